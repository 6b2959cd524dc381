"""A real engine's requests, cancelled wherever they can be."""

import itertools
import threading

import pytest
import torch

from evoke_client.api import calls
from evoke_client.api.requests import Addition, Question
from evoke_client.errors import CancelledError, UnavailableError
from evoke_dist.engine.scheduler.scheduler import Scheduler
from tests import tiny

FACT, QUESTION = "The zebra keeper's code is 4711.", "What is the zebra keeper's code?"


@pytest.mark.parametrize("policy", ["evoke", "h2o"])
@pytest.mark.parametrize("kind", [calls.Add, calls.Ask])
def test_cancelling_at_every_wait_frees_every_page_and_keeps_all_or_nothing(rig, monkeypatch, policy, kind):
    session, serve, waits_left = rig.session(budget=300, policy=policy), Scheduler._serve, [0]
    session.add(tiny.with_fact(700, FACT))

    def cancelling(scheduler, request, need):
        waits_left[0] -= 1
        if not waits_left[0]:
            scheduler.cancel(request)
        serve(scheduler, request, need)

    monkeypatch.setattr(Scheduler, "_serve", cancelling)
    before = session.info().context_tokens
    for waits in itertools.count(1):
        session.release()
        work = (
            Addition(f"{waits}. {tiny.text(400, 3)}") if kind is calls.Add else Question(QUESTION, 5, ignore_eos=True)
        )
        waits_left[0] = waits
        error = session.submit(kind, work).future.exception()
        waits_left[0] = 0
        session.release()
        assert (rig.info().leases, rig.info().hot_tokens, rig.engine.pool._free.all()) == (0, 0, True)
        if session.info().context_tokens > before:  # the commit had begun
            break
        assert isinstance(error, CancelledError)
    assert waits > 10
    assert session.ask(QUESTION).stats.recomputed_tokens == 0


def test_a_request_that_waits_for_a_stalled_store_is_cancelled_at_once_and_late_bytes_land_nowhere(rig, monkeypatch):
    session, get = rig.session(budget=1024), rig.pool.get
    session.add(tiny.text(700))
    session.release()
    reading, go_on, ended = (threading.Event() for _ in range(3))

    def stalled(keys, deliver):
        reading.set()
        go_on.wait(60)
        get(keys, deliver)
        ended.set()

    monkeypatch.setattr(rig.pool, "get", stalled)
    handle = session.start_asking(QUESTION)
    assert reading.wait(60)
    handle.cancel()
    assert isinstance(handle.future.exception(30), CancelledError)
    assert (rig.info().leases, rig.info().hot_tokens) == (0, 0)
    rig.engine.pages.tensor.zero_()
    go_on.set()
    assert ended.wait(60)
    assert not torch.count_nonzero(rig.engine.pages.tensor)


def test_closing_an_engine_fails_its_requests_so_that_they_are_retried(rig):
    session = rig.session(budget=300)
    handles = [session.start_asking("Go on.", 10**6) for _ in range(2)]
    rig.engine.close()
    assert [type(handle.future.exception(10)) for handle in handles] == [UnavailableError] * 2
