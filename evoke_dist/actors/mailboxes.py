"""Holds the output of an engine's requests until their clients poll for it. Ray Client cannot stream a generator.

A client process has one mailbox on each engine, so a single poll brings it the new tokens of all its requests.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from typing import Any

from evoke_client.api import limits
from evoke_client.api.results import Event
from evoke_client.background import RequestHandle
from evoke_client.errors import EngineDiedError, EvokeError
from evoke_dist.actors.protocol import Attempt, Update

_POLL_SECONDS = 2.0
_GATHER_SECONDS = 0.01  # for each busy mailbox, because every poll briefly takes a core from the model
_ABANDONED_SECONDS = 120.0


class _Mailbox:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.attempts: dict[str, tuple[RequestHandle[Any], deque[Event]]] = {}
        self.has_news, self.has_result = asyncio.Event(), asyncio.Event()
        self.is_notified = self.is_streaming = False
        self.polled_at = time.monotonic()
        self.cancelled = deque[str](maxlen=limits.QUEUED_REQUESTS)  # Ray can deliver a cancellation before its start

    def notify(self, of_result: bool = False) -> None:
        """Any thread may call it. It wakes the event loop once for all the tokens of a step."""
        if of_result:
            self._loop.call_soon_threadsafe(self.has_result.set)
        if not self.is_notified:
            self.is_notified = True
            self._loop.call_soon_threadsafe(self.has_news.set)

    def take(self) -> dict[str, Update]:
        self.has_news.clear()
        self.has_result.clear()
        self.is_notified, updates = False, {}
        for id, (handle, queued) in list(self.attempts.items()):
            is_done = handle.future.done()  # read first, so that no event can follow the result
            events = [queued.popleft() for _ in range(len(queued))]
            if is_done:
                del self.attempts[id]
                error = handle.future.exception()
                assert error is None or isinstance(error, EvokeError)
                updates[id] = Update(events, True, None if error else handle.future.result(), error)
            elif events:
                updates[id] = Update(events)
        self.is_streaming = any(not update.done for update in updates.values())
        return updates


class Output:
    """Puts one attempt's events and result into its client's mailbox."""

    def __init__(self, box: _Mailbox, attempt: Attempt) -> None:
        self._box = box
        self._attempt_id = attempt.id
        self._streams = attempt.streams
        self._events = deque[Event]()

    def emit(self, event: Event) -> None:
        if self._streams:
            self._events.append(event)
            self._box.notify()

    def follow(self, handle: RequestHandle[Any]) -> None:
        self._box.attempts[self._attempt_id] = handle, self._events
        handle.future.add_done_callback(lambda _: self._box.notify(of_result=True))


class Mailboxes:
    """Use it from one event loop."""

    def __init__(self) -> None:
        self._boxes = defaultdict[str, _Mailbox](_Mailbox)

    def expect(self, attempt: Attempt) -> Output | None:
        """Returns None if the attempt has been cancelled already."""
        box = self._boxes[attempt.mailbox]
        box.polled_at = time.monotonic()
        return None if attempt.id in box.cancelled else Output(box, attempt)

    async def poll(self, mailbox: str, started: list[str]) -> dict[str, Update]:
        """Waits briefly for news of any attempt. Those of `started` that this engine does not know have failed."""
        box = self._boxes[mailbox]
        box.polled_at = time.monotonic()
        if lost := [id for id in started if id not in box.attempts]:
            failed = Update(done=True, error=EngineDiedError("the engine was restarted during the request"))
            return dict.fromkeys(lost, failed)
        if box.is_streaming:
            busy = sum(bool(each.attempts) for each in self._boxes.values())
            await _wait(box.has_result, _GATHER_SECONDS * min(busy, 10))
        await _wait(box.has_news, _POLL_SECONDS)
        return box.take()

    async def cancel(self, mailbox: str, attempt_id: str) -> None:
        """Returns once the request has stopped, or after a short wait."""
        self._boxes[mailbox].cancelled.append(attempt_id)
        if found := self._boxes[mailbox].attempts.pop(attempt_id, None):
            found[0].cancel()
            stopped, loop = asyncio.Event(), asyncio.get_running_loop()
            found[0].future.add_done_callback(lambda _: loop.call_soon_threadsafe(stopped.set))
            await _wait(stopped, _POLL_SECONDS)

    def drop_abandoned(self) -> None:
        """Cancels the requests of clients that have stopped polling."""
        for name, box in list(self._boxes.items()):
            if time.monotonic() - box.polled_at > _ABANDONED_SECONDS:
                for handle, _ in self._boxes.pop(name).attempts.values():
                    handle.cancel()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
