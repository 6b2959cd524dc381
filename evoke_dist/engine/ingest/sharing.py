"""Lets other engines read some of a document's segments while this one reads the rest."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from evoke_dist.engine.scheduler.call import Call
from evoke_dist.errors import EvokeError

_PATIENCE_SECONDS = 10.0
_PATIENCE_FACTOR = 3  # times this engine's own slowest segment

T = TypeVar("T")


class Share(Generic[T]):
    """The owner takes pieces from the front and helpers from the back. Helpers leave their work in the store."""

    def __init__(self, pieces: Sequence[T], helpers: Sequence[Callable[[T], int]]) -> None:
        self.helped_tokens = 0
        self._first, self._untaken = pieces[:1], deque(pieces[1:])
        self._lent: list[tuple[T, threading.Event]] = []
        self._lock = threading.Lock()
        for helper in helpers[: len(self._untaken)]:
            threading.Thread(target=self._lend, args=(helper,), name="evoke-share", daemon=True).start()

    def pieces(self, call: Call) -> Iterator[T]:
        """Every piece: first the owner's, then the lent ones, each once its helper is done, has failed or is late."""
        slowest_seconds = 0.0
        for piece in itertools.chain(self._first, self._take()):
            started = time.monotonic()
            yield piece
            slowest_seconds = max(slowest_seconds, time.monotonic() - started)
        deadline = time.monotonic() + _PATIENCE_SECONDS + _PATIENCE_FACTOR * slowest_seconds
        for piece, returned in self._lent:
            while not returned.wait(0.1) and time.monotonic() < deadline:
                call.check()
            yield piece

    def close(self) -> None:
        with self._lock:
            self._untaken.clear()

    def _take(self) -> Iterator[T]:
        while True:
            with self._lock:
                if not self._untaken:
                    return
                piece = self._untaken.popleft()
            yield piece

    def _lend(self, helper: Callable[[T], int]) -> None:
        with contextlib.suppress(EvokeError):
            while True:
                with self._lock:
                    if not self._untaken:
                        return
                    piece, returned = self._untaken.pop(), threading.Event()
                    self._lent.append((piece, returned))
                try:
                    tokens = helper(piece)
                    with self._lock:
                        self.helped_tokens += tokens
                finally:
                    returned.set()
