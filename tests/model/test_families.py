"""Each family that runs as transformers' modules, on a tiny random config, within its budget and past it."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file, save_file

from evoke_client.errors import InputError, ModelError
from evoke_dist.blocks.format import HEADER_BYTES
from evoke_dist.model.loading import load_model
from evoke_dist.model.modules import probe
from evoke_dist.model.modules.decoder import ModuleDecoder
from tests import tiny
from tests.model.families import FAMILIES, HYBRIDS, MLA, checkpoint
from tests.oracle import Oracle

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


def assert_exact(sampled, oracle, *messages):
    prompt = oracle.prompt(*messages)
    expected = oracle.logits(prompt + [int(logits.argmax()) for logits in sampled[:-1]])[len(prompt) - 1 :]
    torch.testing.assert_close(torch.stack(sampled), expected, atol=2e-3, rtol=0)
    sampled.clear()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_exact_within_its_budget_resumes_after_a_restart_and_recalls(family, start, tmp_path, sampled):
    folder = checkpoint(tmp_path, family)
    oracle, rig = Oracle(folder), start(folder, dtype="float32")
    assert isinstance(rig.engine.model.decoder, ModuleDecoder)
    (session := rig.session(budget=1024)).add(document := tiny.text(300))
    answer = session.ask("What is this?", max_tokens=8).text
    assert_exact(sampled, oracle, *(history := [("user", document), ("user", "What is this?")]))

    rig.close()
    session = start(rig.engine.model).session()
    stats = session.ask("And then?", max_tokens=2).stats
    assert_exact(sampled, oracle, *history, ("assistant", answer), ("user", "And then?"))
    assert stats.restored_tokens > 300 and stats.prefilled_tokens < 30

    session.add(tiny.with_fact(1500, FACT, 1), "notes")
    session.release()
    reply = session.ask(QUESTION)
    assert any("4711" in block.text and block.tier != "hot" for block in reply.recalled)
    assert reply.stats.recomputed_tokens == 0
    assert reply.stats.prefilled_tokens < (600 if family in HYBRIDS else 60)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_decoding_replays_its_first_step_and_stays_exact(family, start, tmp_path, sampled, monkeypatch):
    folder = checkpoint(tmp_path, family)
    session = start(folder, dtype="float32").session(budget=1024)
    run_model = ModuleDecoder._run_model
    rows = []
    monkeypatch.setattr(ModuleDecoder, "_run_model", lambda *given: rows.append(len(given[1])) or run_model(*given))
    assert session.ask("What is this?", max_tokens=24, ignore_eos=True).stats.generated_tokens == 24
    assert rows.count(1) == 1
    assert_exact(sampled, Oracle(folder), ("user", "What is this?"))


@pytest.mark.parametrize("family", ["gemma4", "deepseek_v3", "qwen3_5"])
def test_a_lossy_codec_restores_every_kind_of_page(family, start, tmp_path, sampled):
    rig = start(checkpoint(tmp_path, family))
    for codec in ("raw", "int8"):
        (session := rig.session(codec, codec=codec)).add(tiny.text(300))
        session.ask("What is this?", max_tokens=1, remember=False)
        session.release()
        assert session.ask("What is this?", max_tokens=1).stats.restored_tokens > 300
    raw, _, hot, restored = sampled
    assert torch.equal(hot, restored) and 0 < (restored - raw).norm() / raw.norm() < 0.2


def test_an_mla_block_holds_only_its_latents(start, tmp_path):
    rig = start(checkpoint(tmp_path, "deepseek_v3"))
    (session := rig.session()).add(tiny.text(200), "notes")
    block, sizes = session.inner.transcript.named["notes"].blocks[0], []
    rig.pool.get([block.key], lambda _, __, payload: sizes.append(HEADER_BYTES + len(payload)))
    latent_bytes = len(block) * 2 * (MLA["kv_lora_rank"] + MLA["qk_rope_head_dim"]) * 4
    assert sizes == [HEADER_BYTES + latent_bytes] and sizes[0] < 1.1 * latent_bytes


def test_a_layer_that_reads_anothers_kv_keeps_none(tmp_path):
    layout = load_model(checkpoint(tmp_path, "gemma4")).key_space("default", "raw").layout
    assert layout == "unrotated [2][2][tokens][2][32], unrotated [1][1][tokens][2][64]"


def test_a_wrappers_vision_weights_are_not_loaded(tmp_path):
    weights = tmp_path / "qwen3_vl" / "model.safetensors"
    whole = load_model(checkpoint(tmp_path, "qwen3_vl")).decoder.shape.parameters
    text = {name: each for name, each in load_file(weights).items() if "visual" not in name}
    assert whole == sum(each.numel() for each in text.values())
    save_file(text, weights, {"format": "pt"})
    assert load_model(str(weights.parent)).decoder.shape.parameters == whole


@pytest.mark.parametrize("family", ["llama4", "deepseek_v3", "gemma4", "lfm2"])
def test_a_token_policy_needs_layers_that_keep_the_same_pages(family, start, tmp_path):
    rig = start(checkpoint(tmp_path, family))
    if family in ("gemma4", "lfm2"):
        with pytest.raises(InputError, match="layers all keep the same pages"):
            rig.session(budget=400, policy="h2o")
        return
    (session := rig.session(budget=400, policy="h2o")).add(tiny.text(700))
    stats = session.ask("What is this?").stats
    assert stats.generated_tokens == 4 and stats.peak_hot_tokens <= 400 < stats.context_tokens


def test_a_model_that_differs_with_paged_attention_is_refused_by_name(tmp_path, monkeypatch):
    folder, describe = checkpoint(tmp_path, "gemma2"), probe._describe
    monkeypatch.setattr(probe, "_describe", lambda *given: dataclasses.replace(describe(*given), soft_cap=0.0))
    with pytest.raises(ModelError, match="'gemma2', which gives logits that differ"):
        load_model(folder, dtype="float32")


def test_settings_that_change_the_kv_change_the_keys(tmp_path):
    folders = [tiny.checkpoint(tmp_path / str(scale), "granitemoe", residual_multiplier=scale) for scale in (1.0, 0.5)]
    models = [*map(load_model, folders), *(load_model(folders[0], quantization=it) for it in ("int8", "int4"))]
    assert len({model.key_space("default", "raw").key_prefix for model in models}) == 4
