"""The scheduler without a model or threads: the test decides when each step and each piece of work ends."""

import random
from concurrent.futures import Future
from contextlib import closing

import numpy as np
import pytest

from evoke_client.errors import CancelledError, UnavailableError
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.scheduler.batching import StepLimits
from evoke_dist.engine.scheduler.needs import (
    Embed,
    Emit,
    ForwardPass,
    Lane,
    LockSession,
    Mass,
    Offload,
    PassOutput,
    Reserve,
    SamplingParams,
    Wait,
)
from evoke_dist.engine.scheduler.page_pool import Account, PagePool
from evoke_dist.engine.scheduler.request import Request, State
from evoke_dist.engine.scheduler.scheduler import Scheduler

CAPACITY, LIMITS, POISON = 600, StepLimits(prefill_tokens=128, shared_prefill_tokens=48, decodes=4), -1


class Harness:
    def __init__(self):
        self.pool, self.now, self.running, self.steps = PagePool(CAPACITY), 0.0, [], []
        self.scheduler = Scheduler(self.pool, LIMITS, self.execute, self.start_work, lambda: self.now)
        self.accounts, self.leases, self.admitted, self.writes = {}, set(), [], 0
        self.owners = np.zeros(CAPACITY, int)  # stands for the KV: the request that last wrote each slot

    def start_work(self, lane, function):
        self.running.append((lane, function, future := Future()))
        return future

    def execute(self, step):
        self.steps.append(step)
        passes = [work for work in step if isinstance(work, ForwardPass)]
        for each in passes:
            assert not self.pool._free[each.slots].any(), "a step uses pages that were freed"
            self.owners[each.slots[each.positions]] = abs(each.tokens)
        return [
            ValueError() if isinstance(work, ForwardPass) and work.tokens[0] < 0 else PassOutput(1) for work in step
        ]

    def finish(self, lane=None, pick=0):
        """Ends one piece of running work."""
        if found := [work for work in self.running if lane in (None, work[0])]:
            self.running.remove(work := found[pick % len(found)])
            if work[2].running() or work[2].set_running_or_notify_cancel():
                work[2].set_result(work[1]())
        self.scheduler.run_once()

    def drain(self):
        self.scheduler.run_once()
        while self.running:
            self.finish()

    def submit(self, coroutine, **named):
        self.scheduler.submit(request := Request(coroutine, **named))
        self.scheduler.run_once()
        return request

    def cancel(self, request):
        self.scheduler.cancel(request)
        self.scheduler.run_once()

    def turn(self, *arguments, **named):
        return self.submit(self._turn(*arguments, **named))

    async def _turn(self, name, session, budget, prompt, decodes=0, mass=None, fails=None, seconds=1e9):
        """Does what a real turn does, and marks its tokens with its `name`, a number above 0."""
        await LockSession(session, seconds)
        account = self.accounts.setdefault(session, Account())
        with closing(await Reserve(account, budget, seconds)) as lease:
            assert all(other.account is not account for other in self.leases)
            self.leases.add(lease)
            self.admitted.append(name)
            try:
                while lease.room_tokens < prompt + decodes:
                    lease.evict(next(iter(account.blocks)))
                await Embed(["a question"])
                await Offload(Lane.STORE, lambda: None, abandonable=True)
                slots = lease.allocate(prompt)
                tokens = np.full(prompt, name * (POISON if fails == "pass" else 1))
                await ForwardPass(tokens, np.arange(prompt), slots, SamplingParams() if decodes else None, mass)
                for _ in range(decodes):
                    slots = np.append(slots, lease.allocate(1))
                    await ForwardPass(tokens[:1], np.array([len(slots) - 1]), slots, SamplingParams())
                    await Emit("a piece")
                assert (self.owners[slots] == name).all(), "another request wrote into these pages"
                if fails == "code":
                    raise ValueError
                lease.keep(name, Summary(name, slots), slots)
                await Offload(Lane.STORE, lambda: None)
                return name
            finally:
                self.leases.remove(lease)

    def check_pages(self):
        scratch = {lease.account: lease.scratch for lease in self.leases}
        held = [
            [*scratch.get(account, ()), *(slot for block in account.blocks.values() for slot in block.slots)]
            for account in self.accounts.values()
        ]
        assert list(map(len, held)) == [account.hot_tokens for account in self.accounts.values()]
        assert sorted(slot for slots in held for slot in slots) == np.flatnonzero(~self.pool._free).tolist()
        assert self.pool.hot_tokens + self.pool._free.sum() == CAPACITY
        assert self.pool.unreserved_tokens == CAPACITY - sum(lease.budget_tokens for lease in self.leases) >= 0
        assert all(lease.room_tokens >= 0 for lease in self.leases)


def sizes(step):
    return {int(abs(each.tokens[0])): len(each.tokens) for each in step if isinstance(each, ForwardPass)}


@pytest.mark.parametrize("seed", range(30))
def test_pages_add_up_budgets_hold_and_nobody_starves(seed):
    """Random arrivals, cancellations, failures, deadlines and orders of completion, on a pool that is too small."""
    rng, harness, requests, cancelled_at = random.Random(seed), Harness(), {}, {}
    waiting_since, queued, last_steps = {}, [], 0
    for name in range(1, 500):
        action, live = rng.random(), [each for each in requests if not each.future.done()]
        if action < 0.15:
            budget, fails = rng.choice([60, 60, 150, 300, 600]), rng.choice([None] * 8 + ["pass", "code"])
            decodes, mass, seconds = rng.choice([0, 3, 12]), rng.choice([None, Mass.TOTAL]), rng.choice([1e9] * 4 + [9])
            turn = harness.turn(
                name, rng.randrange(10), budget, rng.randint(2, budget - 12), decodes, mass, fails, seconds
            )
            requests[turn] = (name, fails, seconds)
        elif action < 0.2 and live:
            cancelled_at.setdefault(victim := rng.choice(live), len(harness.steps))
            harness.cancel(victim)
        elif action < 0.3 and harness.running:  # a worker picks its work up, so that it can no longer be withdrawn
            future = rng.choice(harness.running)[2]
            assert future.done() or future.running() or future.set_running_or_notify_cancel()
        else:
            harness.now += rng.random()
            harness.finish(pick=rng.randrange(100))

        harness.check_pages()
        assert sum(lane is Lane.MODEL for lane, _, _ in harness.running) <= 1
        for request in requests:
            if request in cancelled_at and not request.future.done():  # only running work may still hold it
                in_step = request.state is State.IN_STEP and len(harness.steps) == cancelled_at[request]
                assert in_step or (request.work.running() and not request.need.abandonable)
            if request.state is State.WAITING_FOR_STEP:  # it is served within one round of all the leases
                assert len(harness.steps) - waiting_since.setdefault(request, len(harness.steps)) <= CAPACITY // 60
                assert any(lane is Lane.MODEL for lane, _, _ in harness.running)
            else:
                waiting_since.pop(request, None)
        passed = [requests[each][0] in harness.admitted for each in queued if each.future.done() is False]
        assert passed == sorted(passed, reverse=True), "a request overtook another in the queue for pages"
        queued = list(harness.scheduler._pages.waiting)
        assert not queued or queued[0].need.tokens > harness.pool.unreserved_tokens
        for step in harness.steps[last_steps:]:
            assert list(sizes(step).values()).count(1) <= LIMITS.decodes
            divisible = [len(each.tokens) for each in step if isinstance(each, ForwardPass) and not each.mass]
            assert sum(tokens for tokens in divisible if tokens > 1) <= LIMITS.prefill_tokens + 1
        last_steps = len(harness.steps)

    harness.drain()
    harness.check_pages()
    assert (harness.pool.leases, harness.scheduler.waiting, harness.scheduler.requests) == (0, 0, set())
    for request, (name, fails, seconds) in requests.items():
        allowed = {ValueError if fails else type(None)}
        allowed |= {CancelledError} if request in cancelled_at else set()
        allowed |= {UnavailableError} if seconds < 1e9 else set()
        assert type(request.future.exception(0)) in allowed
        assert request.future.exception() or request.future.result() == name


def until_it_waits_for_the_model(harness, *requests):
    while any(not isinstance(request.need, ForwardPass) for request in requests):
        harness.finish(Lane.STORE if any(lane is Lane.STORE for lane, _, _ in harness.running) else Lane.MODEL)


def test_a_short_question_does_not_wait_for_a_long_document_and_replies_are_in_every_step():
    harness = Harness()
    until_it_waits_for_the_model(harness, harness.turn(1, "document", 500, 500))
    question = harness.turn(2, "question", 60, 20, decodes=2)
    until_it_waits_for_the_model(harness, question)
    harness.drain()
    shared = [sizes(step) for step in harness.steps if 2 in sizes(step)]
    assert shared == [{2: 20, 1: 28}, {2: 1, 1: 48}, {2: 1, 1: 48}]
    assert sum(sizes(step).get(1, 0) for step in harness.steps) == 500


def test_a_stream_of_short_questions_does_not_starve_a_long_document():
    harness = Harness()
    document = harness.turn(1, "document", 300, 300)
    for name in range(2, 200):
        harness.turn(name, name, 50, 32, decodes=1)
        harness.finish(Lane.MODEL)
        harness.finish(Lane.STORE)
    assert document.future.result(0) == 1


def test_a_cancelled_request_gives_its_place_in_either_queue_to_the_next():
    harness = Harness()
    harness.turn(1, "a", 400, 10, decodes=100)
    same_session, large, small = (
        harness.turn(2, "a", 50, 10),
        harness.turn(3, "b", 400, 10),
        harness.turn(4, "c", 50, 10),
    )
    assert (harness.admitted, harness.scheduler.waiting) == ([1], 3)
    for request in (same_session, large):
        harness.cancel(request)
        assert isinstance(request.future.exception(0), CancelledError)
    assert (harness.admitted, harness.scheduler.waiting, small.future.done()) == ([1, 4], 0, False)


def test_every_wait_has_a_deadline():
    async def wait():
        return await Wait(Future(), 5)

    harness = Harness()
    harness.turn(1, "a", 600, 10)
    requests = [
        harness.turn(2, "a", 50, 10, seconds=5),
        harness.turn(3, "b", 50, 10, seconds=5),
        harness.submit(wait()),
    ]
    harness.now = 4.9
    harness.scheduler.run_once()
    assert not any(request.future.done() for request in requests)
    harness.now = 5
    harness.scheduler.run_once()
    assert "busy for 5 s" in str(requests[0].future.exception(0))
    assert "no room for 50 tokens" in str(requests[1].future.exception(0))
    assert requests[2].future.result(0) is False
    harness.now = 4000
    with pytest.raises(UnavailableError, match="did not finish a step"):
        harness.scheduler.run_once()


def test_a_cancelled_request_can_still_wait_while_it_cleans_up():
    async def tidy():
        try:
            await Wait(Future(), 100)
        finally:
            await Offload(Lane.STORE, lambda: cleaned.append(True))

    harness, cleaned = Harness(), []
    harness.cancel(request := harness.submit(tidy()))
    harness.cancel(request)
    harness.drain()
    assert cleaned and isinstance(request.future.exception(0), CancelledError)


def test_an_error_in_the_callers_callback_fails_only_its_request():
    async def speak():
        await Emit("a piece")

    harness = Harness()
    failed, other = harness.submit(speak(), emit=lambda _: 1 / 0), harness.submit(speak())
    assert (type(failed.future.exception(0)), other.future.exception(0)) == (ZeroDivisionError, None)
