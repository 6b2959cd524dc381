"""The engine on a GPU. These need LMDB and gRPC for a real store, but no Ray and no download."""

import pytest
import torch

from tests import tiny
from tests.oracle import Oracle, Shadow

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_float32_logits_match_transformers(start, tmp_path, sampled, family):
    folder = tiny.checkpoint(tmp_path / "model", family, **{"sliding_window": 50} if family == "mistral" else {})
    oracle, rig = Oracle(folder), start(folder, device=None, hot_bytes=1 << 26)
    assert rig.info().device == "cuda"
    rig.session().ask(question := tiny.text(700), max_tokens=20)
    prompt = oracle.prompt(("user", question))
    expected = oracle.logits(prompt + [int(logits.argmax()) for logits in sampled[:-1]])[len(prompt) - 1 :]
    torch.testing.assert_close(torch.stack(sampled), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("dtype", "similarity"), [("float32", 0.99999), ("float16", 0.9999), ("bfloat16", 0.995)])
def test_restored_blocks_match_an_independent_reference(start, tiny_model, sampled, monkeypatch, dtype, similarity):
    shadow, settings = Shadow(Oracle(tiny_model), monkeypatch), {"device": "cuda", "dtype": dtype, "hot_bytes": 1 << 26}
    start(**settings).session(budget=400).add(tiny.with_fact(3000, FACT))
    reply = (session := start(**settings).session()).ask(QUESTION, max_tokens=1, remember=False)
    assert [block.tier for block in reply.recalled if "4711" in block.text] == ["cold"]
    assert torch.cosine_similarity(sampled[0], shadow.logits, dim=0) > similarity
    stats = session.ask(QUESTION, max_tokens=1200, remember=False).stats  # it evicts and recalls as it goes
    assert stats.generated_tokens == 1200 and stats.peak_hot_tokens <= 400


def test_gpu_memory_stays_flat_as_the_context_grows(start):
    session, peaks = start(device="cuda", hot_bytes=1 << 24).session(budget=600), []
    for index, tokens in enumerate((3000, 30_000)):
        torch.cuda.reset_peak_memory_stats()
        session.add(tiny.text(tokens, start=index))
        session.ask(QUESTION)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 1.1 * peaks[0]
