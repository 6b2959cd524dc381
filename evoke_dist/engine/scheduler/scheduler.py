"""The engine's one loop. It resumes requests, gives them what they wait for, and plans each step of the model.

All request code runs on the loop's thread, so the page pool needs no lock. Steps and blocking calls run on workers,
and their results come back as events. The loop therefore keeps going during a step.
"""

import contextlib
import functools
import math
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from evoke_client.errors import CancelledError, UnavailableError
from evoke_dist.engine.scheduler.admission import PageQueue, SessionLocks
from evoke_dist.engine.scheduler.batching import Batcher, Scheduled, StepLimits
from evoke_dist.engine.scheduler.needs import (
    DEFERRED,
    Embed,
    Emit,
    ForwardPass,
    Lane,
    LockSession,
    ModelWork,
    Need,
    Offload,
    Rerank,
    Reserve,
    Wait,
)
from evoke_dist.engine.scheduler.page_pool import PagePool
from evoke_dist.engine.scheduler.request import Request, State

_STEP_SECONDS = 3600.0
_POLL_SECONDS = 60.0

# Returns a result, an exception or DEFERRED for each item. It raises only if the device can no longer be used.
Execute = Callable[[Sequence[ModelWork]], Sequence[object]]


class Scheduler:
    """Any thread may call `submit`, `cancel` and `close`."""

    def __init__(
        self,
        pool: PagePool,
        limits: StepLimits,
        execute: Execute,
        start_work: Callable[[Lane, Callable[[], Any]], Future[Any]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._execute, self._start_work, self._clock = execute, start_work, clock
        self._locks, self._pages, self._batcher = SessionLocks(), PageQueue(pool), Batcher(limits)
        self._events = queue.SimpleQueue[Callable[[], None]]()
        self._ready = deque[tuple[Request, Any, BaseException | None]]()  # each with its result or its error
        self._deadlines: dict[Request, float] = {}
        self._next_deadline = math.inf  # no deadline is earlier
        self._step_deadline: float | None = None  # while a step runs
        self._closed = False
        self.requests: set[Request] = set()  # submitted and not finished

    @property
    def waiting(self) -> int:
        """The number of requests that wait for their session or for pages."""
        return self._locks.waiting + len(self._pages.waiting)

    def submit(self, request: Request) -> None:
        request.future.set_running_or_notify_cancel()  # so that only this class ends it
        self.requests.add(request)
        self._events.put(lambda: self._arrive(request))

    def cancel(self, request: Request) -> None:
        self._events.put(lambda: self._abort(request, CancelledError("the request was cancelled")))

    def close(self) -> None:
        """Fails every request. `run` returns once they have all stopped."""
        self._events.put(self._close)

    def run(self) -> None:
        """Raises if the device fails, or if a step does not end."""
        while not self._closed or self.requests:
            self.run_once(max(min(self._next_deadline - self._clock(), _POLL_SECONDS), 0))

    def run_once(self, timeout_seconds: float = 0) -> None:
        """Waits for an event, advances every request as far as it can go, and starts a step if none is running."""
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=timeout_seconds)()
        for _ in range(self._events.qsize()):
            self._events.get_nowait()()
        self._expire()
        while True:
            for request, lease in self._pages.admit():
                self._wake(request, lease)
            if not self._ready:
                break
            self._resume(*self._ready.popleft())
        if self._step_deadline is None and (step := self._batcher.schedule()):
            self._start_step(step)

    def _arrive(self, request: Request) -> None:
        self._wake(request)
        if self._closed:
            self._abort(request, UnavailableError("the engine is closed"))

    def _close(self) -> None:
        self._closed = True
        for request in self.requests.copy():
            self._abort(request, UnavailableError("the engine is closed"))

    def _wake(self, request: Request, result: Any = None, error: BaseException | None = None) -> None:
        request.state, request.need, request.work = State.READY, None, None
        self._deadlines.pop(request, None)
        self._ready.append((request, result, error))

    def _resume(self, request: Request, result: Any, error: BaseException | None) -> None:
        """Runs the request's code until it needs something, or ends."""
        coroutine = request.coroutine
        try:
            need = request.context.run(lambda: coroutine.throw(error) if error else coroutine.send(result))
        except StopIteration as end:
            self._finish(request).set_result(end.value)
        except Exception as failure:  # it fails this request alone
            self._finish(request).set_exception(failure)
        else:
            if pending := request.take_pending_error():
                return self._wake(request, error=pending)
            try:
                self._serve(request, need)
            except Exception as failure:  # from the caller's `emit`, for example
                self._wake(request, error=failure)

    def _serve(self, request: Request, need: Need[Any]) -> None:
        request.need = need
        match need:
            case Emit(event):
                request.emit(event)
                self._wake(request)
            case ForwardPass() | Embed() | Rerank():
                request.state = State.WAITING_FOR_STEP
                self._batcher.add(request, need)
            case LockSession(session, seconds):
                self._suspend(request, State.WAITING_FOR_SESSION, seconds)
                if self._locks.acquire(request, session):
                    self._wake(request)
            case Reserve(timeout_seconds=seconds):
                self._suspend(request, State.WAITING_FOR_PAGES, seconds)
                self._pages.waiting[request] = need
            case Offload(lane, function):  # a call to a store has a deadline of its own
                request.state = State.WAITING_FOR_WORKER
                request.work = self._start_work(lane, functools.partial(request.context.copy().run, function))
                self._when_done(request.work, lambda work: self._work_done(request, need, work))
            case Wait(future, seconds):
                self._suspend(request, State.WAITING_FOR_WORKER, seconds)
                self._when_done(future, lambda _: self._wake(request, True) if request.need is need else None)
            case _:
                raise TypeError(f"a request awaited {need!r}, which is not one of the scheduler's needs")

    def _suspend(self, request: Request, state: State, timeout_seconds: float) -> None:
        request.state, self._deadlines[request] = state, self._clock() + timeout_seconds
        self._next_deadline = min(self._next_deadline, self._deadlines[request])

    def _when_done(self, future: Future[Any], handle: Callable[[Future[Any]], None]) -> None:
        future.add_done_callback(lambda done: self._events.put(lambda: handle(done)))

    def _work_done(self, request: Request, need: Need[Any], work: Future[Any]) -> None:
        if request.need is need:  # otherwise the request has stopped waiting
            self._wake(request, None if work.exception() else work.result(), work.exception())

    def _start_step(self, step: list[Scheduled]) -> None:
        for each in step:
            each.request.state = State.IN_STEP
        self._step_deadline = self._clock() + _STEP_SECONDS
        running = self._start_work(Lane.MODEL, functools.partial(self._execute, [each.work for each in step]))
        self._when_done(running, lambda done: self._finish_step(step, done.result()))

    def _finish_step(self, step: list[Scheduled], results: Sequence[object]) -> None:
        self._step_deadline = None
        for each, result in zip(step, results, strict=True):
            request = each.request
            if error := request.take_pending_error() or (result if isinstance(result, Exception) else None):
                self._interrupt(request, error)
            elif result is DEFERRED:
                self._serve(request, each.work)
            elif each.is_last:
                self._wake(request, result)
            else:
                request.state = State.WAITING_FOR_STEP

    def _abort(self, request: Request, error: Exception) -> None:
        """Raises the error in the request once, so that its cleanup can still wait for things.

        While a step or a worker uses the request's pages or its session, the error waits for them to finish.
        """
        if request.cancelled or request.state is State.FINISHED:
            return
        request.cancelled, need = True, request.need
        has_started = request.work is not None and not request.work.cancel()  # work that is still queued is withdrawn
        must_finish = has_started and isinstance(need, Offload) and not need.abandonable
        if must_finish or request.state in (State.NEW, State.READY, State.IN_STEP):
            request.pending_error = error
        else:
            self._interrupt(request, error)

    def _interrupt(self, request: Request, error: Exception) -> None:
        """Takes the request out of whichever queue it is in, and resumes it with the error."""
        if request.state is State.WAITING_FOR_SESSION:
            self._locks.release(request)
        self._pages.waiting.pop(request, None)
        self._batcher.remove(request)
        self._wake(request, error=error)

    def _expire(self) -> None:
        now = self._clock()
        if self._step_deadline is not None and now > self._step_deadline:
            raise UnavailableError(f"the model did not finish a step in {_STEP_SECONDS:g} s")
        if now < self._next_deadline:
            return
        for request in [request for request, deadline in self._deadlines.items() if deadline <= now]:
            match request.need:
                case LockSession(timeout_seconds=seconds):
                    self._interrupt(request, UnavailableError(f"the session has been busy for {seconds:g} s"))
                case Reserve(tokens=tokens, timeout_seconds=seconds):
                    reason = f"the hot tier had no room for {tokens} tokens in {seconds:g} s"
                    self._interrupt(request, UnavailableError(reason))
                case _:
                    self._wake(request, False)
        self._next_deadline = min(self._deadlines.values(), default=math.inf)

    def _finish(self, request: Request) -> Future[Any]:
        request.state = State.FINISHED
        self.requests.discard(request)
        self._batcher.remove(request)
        if successor := self._locks.release(request):
            self._wake(successor)
        return request.future
