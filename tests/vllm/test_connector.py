"""Real vLLM, in an environment without Ray, against a real service. `make test-vllm` runs this."""

import contextlib
import functools
import json

import pytest
import safetensors.torch
import torch

from tests import tiny
from tests.oracle import Oracle
from tests.other_engines import engine, service
from tests.rig import until

pytestmark = pytest.mark.timeout(2400)

BLOCK_TOKENS = 128
STORED_TOKENS = 5 * BLOCK_TOKENS
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
SLIDING = ONE_HEAD | {"family": "gemma3_text", "query_pre_attn_scalar": 64, "sliding_window": 200}
SLIDING |= {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = ONE_HEAD | {"family": "lfm2", "block_dim": 64, "conv_dim": 64, "block_auto_adjust_ff_dim": False}
HYBRID |= {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}


@pytest.fixture(scope="module")
def first():
    with engine("vllm", "generate.py") as ask:
        yield ask


@pytest.fixture(scope="module")
def second():
    with engine("vllm", "generate.py") as ask:
        yield ask


@contextlib.contextmanager
def vllm(process, model, **settings):
    assert process(call="start", model=model, **settings) is None
    try:
        yield functools.partial(process, call="generate")
    finally:
        process(call="stop")


def connector(url):
    transfer = {
        "kv_connector": "EvokeConnector",
        "kv_connector_module_path": "evoke_dist.integrations.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"url": url},
    }
    return {"kv_transfer_config": transfer}


def offloading(url, **extra):
    transfer = {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": "evoke_dist.integrations.vllm_offloading",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"url": url, **extra},
    }
    return {"kv_transfer_config": transfer, "kv_offloading_size": 1 / 32}


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{name}.lora_A.weight": torch.randn(8, 64), f"{name}.lora_B.weight": torch.randn(64, 8)}
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def prompt_tokens(seed):
    """The last token directly follows the restored blocks, so that a wrong state or window shows in its logits."""
    return torch.randint(3, 200, [STORED_TOKENS + 1], generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.fixture(scope="module")
def evoke(tmp_path_factory, tiny_model, tiny_embedder):
    """It has no room on disk for a block, so one that is damaged in RAM is lost."""
    data_dir = tmp_path_factory.mktemp("data")
    with service(tiny_model, tiny_embedder, data_dir, warm_bytes="64MiB", cold_bytes="64KiB") as running:
        yield running


@pytest.mark.parametrize("config", [SLIDING, HYBRID], ids=["sliding", "hybrid"])
def test_offloading_restores_windows_and_states_or_recomputes_them(tmp_path, first, second, evoke, config):
    model = tiny.checkpoint(tmp_path / "model", **config)
    oracle = Oracle(model)
    names = ["damaged", "stored", "salted", "reset", "frozen"]  # a vLLM gets each once, so that its own tiers miss

    def cached(generate, name, **others):
        tokens = prompt_tokens(names.index(name))
        reply = generate(prompt_token_ids=tokens, max_tokens=1, **others)
        assert reply["logits"] == pytest.approx(oracle.logits(tokens)[-1].tolist(), abs=1e-3), name
        return reply["cached"]

    with vllm(first, model, **offloading(evoke.url)) as generate:
        start = evoke.warm_bytes
        assert cached(generate, "damaged") == 0
        evoke.damage((start + evoke.warm_bytes) // 2, evoke.warm_bytes)
        assert [cached(generate, name) for name in names[1:]] == [0] * 4

    with vllm(second, model, **offloading(evoke.url)) as generate:
        assert cached(generate, "stored") == STORED_TOKENS
        assert cached(generate, "damaged") < STORED_TOKENS
        assert cached(generate, "salted", cache_salt="another user") == 0
        assert cached(generate, "reset", reset=True) == 0
        with evoke.frozen():
            assert cached(generate, "frozen") == 0


def test_offloading_shares_nothing_across_adapters_tenants_settings_or_weights(tmp_path, first, second, evoke):
    model = tiny.checkpoint(tmp_path / "model", seed=1, **SLIDING)
    adapter = write_adapter(tmp_path / "adapter", seed=0)
    request = {"prompt_token_ids": prompt_tokens(0), "max_tokens": 1}
    with vllm(first, model, enable_lora=True, **offloading(evoke.url)) as generate:
        assert generate(**request)["cached"] == 0
        assert generate(**request, adapter=adapter)["cached"] == 0

    write_adapter(tmp_path / "adapter", seed=1)
    with vllm(second, model, enable_lora=True, **offloading(evoke.url)) as generate:
        assert generate(**request, adapter=adapter)["cached"] == 0
        assert generate(**request)["cached"] == STORED_TOKENS

    with vllm(second, model, enable_lora=True, **offloading(evoke.url, tenant="other")) as generate:
        assert generate(**request)["cached"] == 0
    with vllm(second, model, enable_lora=True, hf_overrides={"rms_norm_eps": 0.1}, **offloading(evoke.url)) as generate:
        assert generate(**request)["cached"] == 0
    tiny.checkpoint(tmp_path / "model", seed=2, **SLIDING)
    with vllm(second, model, enable_lora=True, **offloading(evoke.url)) as generate:
        assert generate(**request)["cached"] == 0


def test_a_second_vllm_writes_the_same_text_whatever_befalls_the_store(tmp_path, first, second, evoke):
    model = tiny.checkpoint(tmp_path / "model", head_dim=64)
    prompt = tiny.text(1500)
    oracle = Oracle(model)
    tokens = oracle.tokenizer.encode(prompt)
    text = oracle.greedy(tokens, 12)
    stored_tokens = (len(tokens) - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    def cached(generate, **others):
        reply = generate(prompt=prompt, max_tokens=12, **others)
        assert reply["text"] == text
        return reply["cached"]

    start = evoke.warm_bytes
    with vllm(first, model, enable_prefix_caching=False, **connector(evoke.url)) as generate:
        assert cached(generate) == 0

    with vllm(second, model, enable_prefix_caching=False, **connector(evoke.url)) as generate:
        assert cached(generate) == stored_tokens

        evoke.damage((start + evoke.warm_bytes) // 2, evoke.warm_bytes)
        cached(generate)
        assert cached(generate) == stored_tokens  # the blocks have been stored anew

        assert cached(generate, cache_salt="another tenant") == 0
        assert cached(generate, reset=True) == 0
        until(lambda: cached(generate) == stored_tokens)
        evoke.store.kill()  # no later test uses the store
        assert cached(generate) == 0


def test_the_plain_connector_tells_a_hybrid_what_to_use(tmp_path, first, evoke):
    model = tiny.checkpoint(tmp_path / "model", **HYBRID)
    assert "evoke_dist.integrations.vllm_offloading" in first(call="start", model=model, **connector(evoke.url))
