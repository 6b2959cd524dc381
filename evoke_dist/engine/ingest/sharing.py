"""Lets idle engines read some of a document's segments while this engine reads the others."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from evoke_client.api.calls import EngineCall
from evoke_client.api.requests import SessionOptions
from evoke_dist.blocks.keys import KeySpace
from evoke_dist.engine.ingest.segments import Segment
from evoke_dist.engine.scheduler.needs import Wait

_MIN_WAIT_SECONDS = 10.0
_WAIT_FACTOR = 3  # times this engine's own slowest segment


@dataclass(frozen=True)
class ReadSegment(EngineCall[int]):
    """Reads a segment of another engine's document into the store. The result is the number of tokens prefilled."""

    space: KeySpace
    segment: Segment


Helper = Callable[[ReadSegment], Future[int]]  # runs it on another engine


class SharedReading:
    """This engine takes segments from the front, and the helpers take them from the back."""

    def __init__(self, space: KeySpace, segments: Sequence[Segment], helpers: Sequence[Helper]) -> None:
        self._space, self._first, self._untaken = space, list(segments[:1]), deque(segments[1:])
        self._lent: list[tuple[Segment, Future[int]]] = []
        self._returned = 0  # how many of those `next` has given out
        self._lock = threading.Lock()  # a helper gets its next segment on whichever thread completes its last
        self._taken_at, self._slowest_seconds, self._deadline = time.monotonic(), 0.0, 0.0
        for helper in helpers:
            self._lend(helper)

    @property
    def helped_tokens(self) -> int:
        return sum(work.result() for _, work in self._lent if work.done() and not work.exception())

    async def next(self) -> Segment | None:
        """Gives out every segment once. A lent one comes after its helper has finished, has failed or is late."""
        now = time.monotonic()
        self._slowest_seconds, self._taken_at = max(self._slowest_seconds, now - self._taken_at), now
        with self._lock:
            if self._first or self._untaken:
                return self._first.pop() if self._first else self._untaken.popleft()
        if self._returned == len(self._lent):
            return None
        self._deadline = self._deadline or now + _MIN_WAIT_SECONDS + _WAIT_FACTOR * self._slowest_seconds
        segment, work = self._lent[self._returned]
        self._returned += 1
        await Wait(work, self._deadline - now)
        return segment

    def close(self) -> None:
        with self._lock:
            self._untaken.clear()

    def _lend(self, helper: Helper) -> None:
        with self._lock:
            if not self._untaken:
                return
            segment = self._untaken.pop()
            options = SessionOptions("a shared document", tenant=self._space.tenant)
            work = helper(ReadSegment(options, self._space, segment))
            self._lent.append((segment, work))
        work.add_done_callback(lambda done: None if done.exception() else self._lend(helper))
