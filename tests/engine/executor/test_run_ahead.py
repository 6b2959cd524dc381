"""Running ahead, through the graphs' buffers on a CPU: it spares the steps their own replay, and changes no reply."""

import pytest
import torch

from evoke_dist.engine.executor.run_ahead import RunAhead
from evoke_dist.engine.generate import reply
from evoke_dist.model import loading
from evoke_kernels import CheckedKernels, ReferenceKernels
from tests import tiny


@pytest.fixture(autouse=True)
def capturable(monkeypatch):
    monkeypatch.setattr(loading, "best_kernels", lambda *given: CheckedKernels(ReferenceKernels(*given), given[1]))
    monkeypatch.setattr(ReferenceKernels, "capturable", True)


@pytest.fixture
def taken(monkeypatch):
    """For each step that decodes, how many of its passes had run ahead, and how many it has."""
    seen, take = [], RunAhead.take

    def counted(self, decodes):
        found = take(self, decodes)
        seen.append((len(found[0]) if found else 0, len(decodes)))
        return found

    monkeypatch.setattr(RunAhead, "take", counted)
    return seen


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({}, {}),
        ({"codec": "int4"}, {}),
        ({"policy": "streaming"}, {"temperature": 0.7, "seed": 1, "frequency_penalty": 0.5}),
        ({}, {"regex": "[a-z ]{3000}"}),
    ],
)
def test_a_reply_that_outgrows_its_budget_has_the_same_logits(start, sampled, taken, monkeypatch, options, sampling):
    """Its blocks are closed, rounded, dropped and recalled while a pass that attends to them has been launched."""

    def converse(tenant):
        rig = start()
        rig.engine.pages.tensor.fill_(torch.nan)
        (session := rig.session(tenant=tenant, budget=300, **options)).add(tiny.text(700))
        sampled.clear()
        taken.clear()
        assert session.ask("What is this?", 200, ignore_eos=True, **sampling).stats.peak_hot_tokens <= 300
        session.ask("And then?", 5)
        return torch.stack(sampled)

    logits = converse("ahead")
    assert 0.8 * len(taken) < sum(found for found, _ in taken) < len(taken) - 2
    monkeypatch.setattr(RunAhead, "launch", lambda *_: None)
    torch.testing.assert_close(logits, converse("plain"))


def test_a_reply_that_joins_waits_one_step_and_each_is_what_it_would_be_alone(rig, taken):
    sessions = [rig.session(str(number), budget=400) for number in range(4)]

    def ask(number):
        return sessions[number].start_asking(tiny.text(30 + 60 * number, number), 70 - 15 * number, remember=False)

    alone = [ask(number).result().text for number in range(4)]
    taken.clear()
    assert [handle.result().text for handle in list(map(ask, range(4)))] == alone
    assert (4, 4) in taken and any(0 < found < decodes for found, decodes in taken)


def test_a_pass_that_is_left_over_serves_no_other_reply(rig, sampled):
    """Each reply is of one repeated token, and the second's first decode is where the first's next one would be."""
    forced, session = {"logit_bias": ((100, 100),), "remember": False}, rig.session(budget=400)
    _, first, second = (session.ask(text, 2, **forced).stats.prefilled_tokens for text in ("b!", "a", "b!"))
    assert second == first + 1
    torch.testing.assert_close(sampled[5], sampled[1])


def test_a_draft_stops_the_running_ahead_so_that_it_is_verified(start, taken, monkeypatch):
    calls = iter(range(100))
    monkeypatch.setattr(reply, "draft", lambda _, most_tokens: [100] * most_tokens * (next(calls) >= 5))
    session = start(draft_tokens=7).session(budget=400)
    taken.clear()
    assert session.ask("Go on.", 39, logit_bias=((100, 100),), remember=False).stats.generated_tokens == 39
    assert [found for found, _ in taken] == [0, 1, 1, 1, 1, 1, 0, 0, 0, 0]


def test_a_reply_can_fill_the_whole_window(start):
    rig = start(hot_bytes=256 * 1024)
    stats = rig.session(policy="full").ask("Go on.", 500, ignore_eos=True, remember=False).stats
    assert stats.peak_hot_tokens == rig.engine.model.decoder.max_positions
