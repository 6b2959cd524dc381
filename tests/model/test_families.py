"""Each family that runs as transformers' modules, on a tiny random config, within its budget and past it."""

import pytest
import torch

from evoke_dist.errors import ModelError
from evoke_dist.model.loading import load_model
from evoke_dist.model.modules import probe
from evoke_dist.model.modules.decoder import ModuleDecoder
from tests import tiny
from tests.model.test_exactness import GRANITE
from tests.oracle import Oracle

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"
MIXED = {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "rope_theta": 1e4}
FAMILIES = {
    "gemma2": MIXED | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 20},
    "gemma3_text": MIXED | {"stored": torch.bfloat16},
    "phi3": {
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 1024,
        "rope_parameters": LONG | {"partial_rotary_factor": 0.75},
        "sliding_window": 200,
    },
    "granite": GRANITE | {"hidden_act": "gelu"},  # with SiLU and no experts, the compact decoder runs Granite
    "granitemoehybrid": GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 2, "mamba_n_heads": 4},
    "olmo2": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "mixtral": {"num_local_experts": 4, "sliding_window": 60},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    # The code was not written for these.
    "cohere2": MIXED | {"head_dim": None},
    "glm4": {},
    "gpt_neox": {"head_dim": None, "num_key_value_heads": None},
    "ministral": MIXED,
    "starcoder2": {},
    "llama": {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_exact_within_its_budget_and_recalls_past_it(family, start, tmp_path, sampled):
    folder = tiny.checkpoint(tmp_path / "model", family, pad_token_id=0, **FAMILIES[family])
    oracle, rig = Oracle(folder), start(folder, dtype="float32")
    assert isinstance(rig.engine.model.decoder, ModuleDecoder)
    (session := rig.session(budget=600)).add(document := tiny.text(300))
    session.ask("What is this?", max_tokens=12)
    prompt = oracle.prompt(("user", document), ("user", "What is this?"))
    expected = oracle.logits(prompt + [int(logits.argmax()) for logits in sampled[:-1]])[len(prompt) - 1 :]
    torch.testing.assert_close(torch.stack(sampled), expected, atol=2e-3, rtol=0)
    session.add(tiny.with_fact(1500, FACT, 1), "notes")
    session.release()
    reply = session.ask(QUESTION)
    assert any("4711" in block.text and block.tier != "hot" for block in reply.recalled)
    assert reply.stats.recomputed_tokens == 0 and reply.stats.prefilled_tokens < 60


def test_a_model_that_differs_with_paged_attention_is_refused_by_name(tmp_path, monkeypatch):
    folder, describe = tiny.checkpoint(tmp_path, "gemma2", **FAMILIES["gemma2"]), probe._describe
    monkeypatch.setattr(probe, "_describe", lambda *given: describe(*given[:-1], given[-1] | {"softcap": None}))
    with pytest.raises(ModelError, match="'gemma2', which gives logits that differ"):
        load_model(folder, dtype="float32")


def test_settings_that_change_the_kv_change_the_keys(tmp_path):
    folders = [tiny.checkpoint(tmp_path / str(scale), "granitemoe", residual_multiplier=scale) for scale in (1.0, 0.5)]
    models = [*map(load_model, folders), *(load_model(folders[0], quantization=it) for it in ("int8", "int4"))]
    assert len({model.key_space("default", "raw").key_prefix for model in models}) == 4
