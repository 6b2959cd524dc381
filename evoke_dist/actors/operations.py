"""Requests that run in threads while their callers poll for events. Ray Client cannot stream from a generator."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

from evoke_dist.actors.protocol import Request, Update
from evoke_dist.api import limits
from evoke_dist.api.results import Event
from evoke_dist.engine.scheduler.call import Call
from evoke_dist.errors import BusyError, EvokeError, UnavailableError

POLL_SECONDS = 2.0
_GATHER_SECONDS = 0.01  # for each request: every poll takes a core from the model for a moment
_ABANDONED_SECONDS = 120.0
_FORGOTTEN_SECONDS = 3600.0


class _Operation:
    def __init__(self, request: Request, streams: bool) -> None:
        self._loop, self._streams = asyncio.get_running_loop(), streams
        self.call = Call(self._emit, request.id, request.tenure)
        self.events: list[Event] = []
        self.outcome: Update | None = None
        self.changed, self.ended = asyncio.Event(), asyncio.Event()
        self.polled_at = time.monotonic()

    def run(self, work: Callable[[Call], Any]) -> None:
        try:
            self.outcome = Update(result=work(self.call))
        except EvokeError as error:
            self.outcome = Update(error=error)
        for event in (self.changed, self.ended):
            self._loop.call_soon_threadsafe(event.set)

    def _emit(self, event: Event) -> None:
        if self._streams:
            self.events.append(event)
            self._loop.call_soon_threadsafe(self.changed.set)


class Operations:
    """Used from one event loop."""

    def __init__(self) -> None:
        self._operations: dict[str, _Operation] = {}

    @property
    def running(self) -> int:
        return sum(operation.outcome is None for operation in self._operations.values())

    def start(self, request: Request, streams: bool, work: Callable[[Call], Any]) -> None:
        """`work` may raise only EvokeError."""
        if request.id not in self._operations:
            if self.running >= limits.QUEUED_REQUESTS:
                raise BusyError(
                    f"the engine has {limits.QUEUED_REQUESTS} requests, which is the limit: try again later"
                )
            operation = self._operations[request.id] = _Operation(request, streams)
            threading.Thread(target=operation.run, args=(work,), name="evoke-request", daemon=True).start()

    async def poll(self, request_id: str, seen_events: int) -> Update:
        operation = self._operations.get(request_id)
        if operation is None:
            return Update(done=True, error=UnavailableError("the engine was restarted during the request"))
        operation.polled_at = time.monotonic()
        operation.changed.clear()
        if seen_events:
            await _wait(operation.ended, _GATHER_SECONDS * min(self.running, 10))
        if operation.outcome is None and len(operation.events) == seen_events:
            await _wait(operation.changed, POLL_SECONDS)
        outcome, events = operation.outcome, operation.events[seen_events:]
        if outcome is None:
            return Update(events)
        self._operations.pop(request_id, None)
        return Update(events, True, outcome.result, outcome.error)

    async def cancel(self, request_ids: list[str] | None = None, timeout_seconds: float = POLL_SECONDS) -> None:
        """None cancels them all."""
        ids = list(self._operations) if request_ids is None else request_ids
        cancelled = [self._operations.pop(id) for id in ids if id in self._operations]
        for operation in cancelled:
            operation.call.cancelled.set()
        await asyncio.gather(*(_wait(operation.ended, timeout_seconds) for operation in cancelled))

    def drop_abandoned(self) -> None:
        for id, operation in list(self._operations.items()):
            unpolled_seconds = time.monotonic() - operation.polled_at
            if unpolled_seconds > _ABANDONED_SECONDS:
                operation.call.cancelled.set()
            if unpolled_seconds > _FORGOTTEN_SECONDS:
                del self._operations[id]


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
