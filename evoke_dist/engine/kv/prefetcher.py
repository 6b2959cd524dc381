"""A bounded buffer on the engine's host. Between turns, a thread fills it with blocks that the next turn may need."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from evoke_client.api.results import Tier
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store.interface import Storage

_BATCH_BLOCKS = 4  # a demand read never waits behind more than this
_WAITING_SESSIONS = 64
_FETCH_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Prefetcher:
    def __init__(self, storage: Storage, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.staged_blocks = self.used_blocks = 0  # totals; a staged block counts as used at most once
        self._storage = storage
        self._unused: set[BlockKey] = set()
        self._staged: OrderedDict[BlockKey, tuple[Tier, bytes]] = OrderedDict()  # in eviction order
        self._wanted: OrderedDict[Hashable, list[BlockKey]] = OrderedDict()
        self._demands = 0
        self._fetching: list[BlockKey] = []
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="evoke-prefetch", daemon=True).start()

    def want(self, session: Hashable, keys: list[BlockKey]) -> None:
        """Replaces the session's list of blocks to fetch. The likeliest come first, and all must fit the buffer."""
        with self._changed:
            for key in reversed(keys):
                if key in self._staged:
                    self._staged.move_to_end(key)
            self._wanted.pop(session, None)
            if lacking := [key for key in keys if key not in self._staged]:
                self._wanted[session] = lacking
            if len(self._wanted) > _WAITING_SESSIONS:
                self._wanted.popitem(last=False)
            self._changed.notify_all()

    def staged(self, key: BlockKey) -> tuple[Tier, bytes] | None:
        """Returns the tier that the block came from and its payload, if it is in the buffer."""
        return self._staged.get(key)

    def used(self, keys: list[BlockKey]) -> None:
        with self._changed:
            self.used_blocks += len(self._unused.intersection(keys))
            self._unused.difference_update(keys)

    def discard(self, unwanted: Callable[[BlockKey], bool]) -> None:
        """Drops these blocks from the buffer and from the lists. It waits for a fetch that includes any."""
        with self._changed:
            kept = {session: [key for key in keys if not unwanted(key)] for session, keys in self._wanted.items()}
            self._wanted = OrderedDict((session, keys) for session, keys in kept.items() if keys)
            self._changed.wait_for(lambda: not any(map(unwanted, self._fetching)), _FETCH_SECONDS)
            for key in list(filter(unwanted, self._staged)):
                self._unstage(key)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wraps a demand read: no prefetch starts until it ends."""
        with self._changed:
            self._demands += 1
        try:
            yield
        finally:
            with self._changed:
                self._demands -= 1
                self._changed.notify_all()

    def wait_until_idle(self, timeout_seconds: float) -> bool:
        """Waits until every wanted block has been tried."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._wanted and not self._fetching, timeout_seconds)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._fetching, _FETCH_SECONDS)

    def _run(self) -> None:
        while batch := self._next_batch():
            try:
                self._storage.get(batch, self._stage)
            except Exception:  # this thread must outlive any failure; a demand read will try again
                _log.exception("a prefetch failed")

    def _next_batch(self) -> list[BlockKey]:
        with self._changed:
            self._fetching = []
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or (self._wanted and not self._demands))
            if self._closed:
                return []
            session, keys = self._wanted.popitem(last=False)
            if keys[_BATCH_BLOCKS:]:
                self._wanted[session] = keys[_BATCH_BLOCKS:]  # sessions take turns
            self._fetching = keys[:_BATCH_BLOCKS]
            return self._fetching

    def _stage(self, key: BlockKey, tier: Tier, payload: memoryview) -> None:
        with self._changed:
            if key not in self._staged and len(payload) <= self.limit_bytes:
                while self.used_bytes + len(payload) > self.limit_bytes:
                    self._unstage(next(iter(self._staged)))
                self._staged[key] = (tier, bytes(payload))
                self.used_bytes += len(payload)
                self.staged_blocks += 1
                self._unused.add(key)

    def _unstage(self, key: BlockKey) -> None:
        self.used_bytes -= len(self._staged.pop(key)[1])
        self._unused.discard(key)
