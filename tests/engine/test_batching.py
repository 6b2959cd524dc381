"""Several sessions in one step of the model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from evoke_dist.engine.executor import runner
from evoke_dist.engine.scheduler.call import Call
from tests import tiny


@pytest.fixture
def steps(monkeypatch):
    """Each step's new tokens, by pass."""
    seen, run = [], runner.run_passes
    monkeypatch.setattr(
        runner, "run_passes", lambda *given: seen.append([len(each.tokens) for each in given[2]]) or run(*given)
    )
    return seen


def test_replies_share_steps_and_are_what_they_would_be_alone(rig, steps):
    policies = ("evoke", "evoke", "streaming", "h2o")
    sessions = [rig.session(str(n), budget=400, policy=policy) for n, policy in enumerate(policies)]
    for number, session in enumerate(sessions):
        session.add(tiny.text(900, start=number))

    def answer(session):
        return session.ask("What is this?", 150, remember=False).text

    alone = list(map(answer, sessions))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(answer, sessions)) == alone
    assert [1, 1, 1, 1] in steps


def test_a_long_read_is_cut_up_between_the_tokens_of_a_reply(rig, steps):
    begun, call = threading.Event(), Call()
    call.emit = lambda _: begun.set()
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(rig.session("chat", budget=400).ask, "Go on.", 10**6, call)
        begun.wait(60)
        steps.clear()
        rig.session("reader", budget=1024).add(tiny.text(3000))
        call.cancelled.set()
    assert reply.exception()
    assert max(map(sum, steps)) <= 97
    assert any(min(step) == 1 < max(step) for step in steps)


def test_64_turns_at_once_on_a_pool_that_fits_8_all_finish_with_their_whole_recall(start):
    rig = start(hot_bytes=8 * 300 * 1024)
    sessions = [rig.session(str(number), budget=300) for number in range(64)]
    for session in sessions:
        session.add(tiny.with_fact(700, "The zebra keeper's code is 4711."))
    assert rig.engine.info().hot_tokens < 1000  # they share their pages

    def answer(session):
        reply = session.ask("What is the zebra keeper's code?", 8, remember=False)
        return reply.text, [block.text for block in reply.recalled]

    with ThreadPoolExecutor(64) as threads:
        assert list(threads.map(answer, sessions)) == [answer(sessions[0])] * 64


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_one_native_call_gives_just_what_its_kernels_do_one_by_one(start, tmp_path, sampled, family):
    rig = start(tiny.checkpoint(tmp_path / "model", family, sliding_window=50), dtype="bfloat16")
    for _ in range(2):
        rig.session().ask(tiny.text(400), 5, remember=False)
        rig.session().release()
        rig.engine.runtime.runner.model.decoder.stack = None
    assert torch.equal(torch.stack(sampled[:5]), torch.stack(sampled[5:]))
