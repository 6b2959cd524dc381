import json
import re

import pytest
from typer.testing import CliRunner

from evoke_dist.cli.main import app
from tests import tiny

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}


def plan(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)])


def test_a_llama_3_8b_at_100000_tokens_has_13_gb_of_kv(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    flags = ["--model", tmp_path, "--context", "100k", "--sessions", 50, "--budget", 4096]
    assert "100,000 tokens has 13.1 GB of KV" in plan(*flags).stdout
    need = json.loads(plan(*flags, "--active", 10, "--json").stdout)
    assert (need["kv_bytes_per_token"], need["hot_bytes"]) == (131_072, 10 * 4096 * 131_072)
    assert (need["warm_bytes"], need["cold_bytes"]) == (10 * 2 * 13_107_200_000, 50 * 2 * 13_107_200_000)
    assert "not a count" in plan(*flags, "--sessions", "0").output


@pytest.mark.parametrize(("model", "kv", "weights"), [("llama-3-8b", "13.1", "16.1"), ("llama-3-70b", "32.8", "141")])
def test_a_built_in_model_needs_no_file_and_no_hub(model, kv, weights):
    assert re.search(
        f"has {kv} GB of KV.*weights +{weights} GB", plan("--model", model, "--context", "100k").stdout, re.S
    )


def test_the_version_is_shown():
    assert re.fullmatch(r"evoke \d+\.\d+\S*\n", CliRunner().invoke(app, ["--version"]).stdout)


@pytest.mark.parametrize("codec", ["raw", "int8", "int4"])
def test_the_plan_foretells_what_a_store_comes_to_hold(rig, tiny_model, codec):
    tokens = rig.session(budget=400, codec=codec).add(tiny.text(8000)).tokens
    need = json.loads(
        plan("--model", tiny_model, "--context", tokens, "--replicas", 1, "--codec", codec, "--json").stdout
    )
    assert rig.store.tiers.warm.used_bytes == pytest.approx(need["warm_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("settings", "kv_bytes", "state_bytes"),
    [
        ({"model_type": "deepseek_v3"}, 61 * (512 + 64) * 2, 0),
        ({"model_type": "qwen3_5"}, 8 * 4 * 2 * 256 * 2, 24 * (32 * 128 * 128 + 8192 * 4) * 4),
    ],
)
def test_each_layer_counts_with_what_it_keeps(tmp_path, settings, kv_bytes, state_bytes):
    (tmp_path / "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
    need = json.loads(plan("--model", tmp_path, "--context", 1000, "--json").stdout)
    assert (need["kv_bytes_per_token"], need["state_bytes"]) == (kv_bytes, state_bytes)
    assert need["cold_bytes"] == 2 * (1000 * kv_bytes + state_bytes)
