"""A remembered reply keeps the KV that its decoding computed."""

import pytest
import torch

from tests import tiny
from tests.oracle import Oracle

SENTENCE = "The ferry leaves at noon from the north pier"


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("text", [SENTENCE, ". ".join([SENTENCE] * 5)])
def test_no_token_runs_twice_and_the_next_turn_is_exact(rig, tiny_model, script, steps, monkeypatch, text, is_cut):
    tokens = len(tiny.tokenizer().encode(text))
    script(text)
    session = rig.session()
    reply = session.ask("When?", tokens if is_cut else 500, ignore_eos=False)
    assert (reply.text, reply.finish_reason) == (text, "length" if is_cut else "stop")
    assert sum(len(each.tokens) for step in steps for each in step) == reply.stats.context_tokens

    oracle = Oracle(tiny_model)
    prompt = oracle.prompt(("user", "When?"), ("assistant", text), ("user", "Where?"))
    expected = oracle.logits(prompt)[-1].log_softmax(0).topk(3)
    monkeypatch.undo()
    second = session.ask("Where?", 1, logprobs=3)
    assert second.stats.recomputed_tokens == 0
    found = torch.tensor([each.logprob for each in second.logprobs[0].top])
    torch.testing.assert_close(found, expected.values, atol=1e-4, rtol=0)
