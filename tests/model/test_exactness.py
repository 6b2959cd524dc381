"""While a session fits its budget, the engine computes what transformers does."""

import pytest
import torch

from evoke_dist.model import loading
from evoke_kernels import ReferenceKernels
from tests import tiny
from tests.oracle import Oracle

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"rope_theta": 10000.0, "original_max_position_embeddings": 256}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 2.0}
DENSE = {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "mamba_n_heads": 4,
}
MODELS = {
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granite 4": ("granitemoehybrid", GRANITE | DENSE | {"shared_intermediate_size": 80}),
    "mistral with layer types": (
        "mistral",
        {"sliding_window": 50, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "llama": ("llama", {}),
    "llama 3 rope, tied, bfloat16 weights": (
        "llama",
        {"rope_parameters": LLAMA3 | ORIGINAL, "tie_word_embeddings": True, "stored": torch.bfloat16},
    ),
    "llama with biases, float16 weights": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "stored": torch.float16},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a sliding window": ("mistral", {"sliding_window": 50}),
    "qwen2": ("qwen2", {"head_dim": 16}),
    "qwen2 with one sliding layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3 without a preamble": ("qwen3", {"template": tiny.NO_PREAMBLE}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
}


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, kernels, start, tmp_path, sampled, monkeypatch):
    if kernels == "reference":
        monkeypatch.setattr(loading, "best_kernels", ReferenceKernels)
    folder = tiny.checkpoint(tmp_path / "model", MODELS[name][0], **MODELS[name][1])
    oracle, session = Oracle(folder), start(folder, dtype="float32").session(budget=1024)
    session.add(document := tiny.text(600))
    session.ask("What is this?", max_tokens=70)
    prompt = oracle.prompt(("user", document), ("user", "What is this?"))
    expected = oracle.logits(prompt + [int(logits.argmax()) for logits in sampled[:-1]])[len(prompt) - 1 :]
    torch.testing.assert_close(torch.stack(sampled), expected, atol=1e-3, rtol=0)


def test_later_turns_match_transformers_after_a_restart(start, tiny_model, sampled):
    oracle, messages = Oracle(tiny_model), [("system", "Answer in French.")]
    for question in ("\nFirst?", "Second, with a trailing space ", "Third?"):
        sampled.clear()
        reply = start().session(budget=1024, system="Answer in French.").ask(question, max_tokens=80)
        prompt = oracle.prompt(*messages, ("user", question))
        torch.testing.assert_close(sampled[0], oracle.logits(prompt)[-1], atol=1e-3, rtol=0)
        assert reply.recalled == []
        assert reply.stats.recomputed_tokens == 0
        assert reply.stats.prefilled_tokens + reply.stats.restored_tokens == len(prompt)
        messages += [("user", question), ("assistant", reply.text)]


def test_a_session_is_exact_again_once_it_fits_again(rig, tiny_model, sampled):
    oracle, session = Oracle(tiny_model), rig.session(budget=512)
    session.add(tiny.text(2000), "long")
    session.add("A short note.")
    session.remove("long")
    session.ask("Well?")
    expected = oracle.logits(oracle.prompt(("user", "A short note."), ("user", "Well?")))[-1]
    torch.testing.assert_close(sampled[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_logits_stay_close(start, tiny_model, sampled, dtype):
    oracle = Oracle(tiny_model)
    start(dtype=dtype).session().ask(question := tiny.text(300))
    expected = oracle.logits(oracle.prompt(("user", question)))[-1]
    assert torch.cosine_similarity(sampled[0], expected, dim=0) > 0.999
