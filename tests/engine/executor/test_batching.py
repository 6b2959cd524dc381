"""Several sessions in one step of the model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.engine.executor import executor
from tests import tiny


def sizes(steps):
    return [[len(each.tokens) for each in step] for step in steps]


def test_replies_share_steps_and_are_what_they_would_be_alone(rig, steps):
    policies = ("evoke", "evoke", "streaming", "h2o")
    sessions = [rig.session(str(n), budget=400, policy=policy) for n, policy in enumerate(policies)]
    for number, session in enumerate(sessions):
        session.add(tiny.text(900, start=number))

    def ask(number):
        sampling = {"temperature": number / 2, "top_p": (1, 1, 0.9, 1)[number], "seed": number}
        return sessions[number].start_asking("What is this?", 150, remember=False, **sampling)

    alone = [ask(number).result().text for number in range(4)]
    assert [handle.result().text for handle in list(map(ask, range(4)))] == alone
    assert [1, 1, 1, 1] in sizes(steps)


def test_a_long_read_is_cut_up_between_the_tokens_of_a_reply(rig, steps):
    begun, reader = threading.Event(), rig.session("reader", budget=1024)
    reply = rig.session("chat", budget=400).start_asking("Go on.", 10**6, lambda _: begun.set())
    assert begun.wait(60)
    steps.clear()
    reader.add(tiny.text(3000))
    reply.close()
    assert max(map(sum, sizes(steps))) <= 98
    assert any(min(step) == 1 < max(step) for step in sizes(steps))


@pytest.mark.parametrize(("policy", "measured"), [("evoke", True), ("streaming", False), ("full", False)])
def test_attention_is_measured_only_for_a_policy_that_uses_it(rig, steps, policy, measured):
    rig.session(policy=policy).ask("Why?")
    assert any(each.mass for step in steps for each in step) == measured


def test_a_pass_that_raises_fails_only_its_own_request(rig, monkeypatch):
    good, bad, forward = rig.session("good", budget=400), rig.session("bad", budget=400), executor.forward
    expected, shared = good.ask("Go on.", 300, remember=False).text, threading.Event()

    def failing(decoder, pages, passes):
        if len(passes) > 1:
            shared.set()
        if shared.is_set() and any(each.sampling and each.sampling.temperature for each in passes):
            raise IndexError("a page is outside the pool")
        return forward(decoder, pages, passes)

    monkeypatch.setattr(executor, "forward", failing)
    failed = bad.start_asking("Go on.", 10**6, temperature=1.0)
    assert good.ask("Go on.", 300, remember=False).text == expected
    with pytest.raises(EvokeError, match="IndexError: a page is outside"):
        failed.result()


def test_a_failed_device_ends_the_engine_and_its_requests_can_be_retried_elsewhere(start, monkeypatch):
    ended = threading.Event()
    rig = start(on_failure=ended.set)
    session = rig.session()
    monkeypatch.setattr(rig.engine.scheduler, "_execute", lambda step: 1 / 0)
    with pytest.raises(UnavailableError, match="has stopped"):
        session.ask("Why?")
    assert ended.wait(10)
    start()  # the fixture checks the leases of the last engine only


def test_64_turns_at_once_on_a_pool_that_fits_8_all_finish_with_their_whole_recall(start):
    rig = start(hot_bytes=8 * 300 * 1024)
    sessions = [rig.session(str(number), budget=300) for number in range(64)]
    for session in sessions:
        session.add(tiny.with_fact(700, "The zebra keeper's code is 4711."))
    assert rig.info().hot_tokens < 1000  # they share their pages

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
        rig.engine.model.decoder.stack = None
    assert torch.equal(torch.stack(sampled[:5]), torch.stack(sampled[5:]))
