"""A bounded buffer on the engine's host, filled between turns with the blocks that the next may need."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from evoke_dist.api.results import Tier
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
        self.staged_blocks = self.used_blocks = 0  # ever; a block is used at most once for each time it is staged
        self._storage = storage
        self._unused: set[BlockKey] = set()
        self._staged: OrderedDict[BlockKey, tuple[Tier, bytes]] = OrderedDict()  # the first is the first to go
        self._wishes: OrderedDict[Hashable, list[BlockKey]] = OrderedDict()
        self._demands = 0
        self._fetching: list[BlockKey] = []
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="evoke-prefetch", daemon=True).start()

    def wish(self, session: Hashable, keys: list[BlockKey]) -> None:
        """Replaces the session's earlier wish. The likeliest come first, and all together must fit the buffer."""
        with self._changed:
            for key in reversed(keys):
                if key in self._staged:
                    self._staged.move_to_end(key)
            self._wishes.pop(session, None)
            if lacking := [key for key in keys if key not in self._staged]:
                self._wishes[session] = lacking
            if len(self._wishes) > _WAITING_SESSIONS:
                self._wishes.popitem(last=False)
            self._changed.notify_all()

    def staged(self, key: BlockKey) -> tuple[Tier, bytes] | None:
        """The tier that the block came from, and its payload."""
        return self._staged.get(key)

    def used(self, keys: list[BlockKey]) -> None:
        with self._changed:
            self.used_blocks += len(self._unused.intersection(keys))
            self._unused.difference_update(keys)

    def discard(self, unwanted: Callable[[BlockKey], bool]) -> None:
        """Such blocks leave the buffer and the wishes."""
        with self._changed:
            kept = {session: [key for key in keys if not unwanted(key)] for session, keys in self._wishes.items()}
            self._wishes = OrderedDict((session, keys) for session, keys in kept.items() if keys)
            self._changed.wait_for(lambda: not any(map(unwanted, self._fetching)), _FETCH_SECONDS)
            for key in list(filter(unwanted, self._staged)):
                self._unstage(key)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """No prefetch starts while a demand read is under way."""
        with self._changed:
            self._demands += 1
        try:
            yield
        finally:
            with self._changed:
                self._demands -= 1
                self._changed.notify_all()

    def settle(self, timeout_seconds: float) -> bool:
        """Waits until every wish has been tried."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._wishes and not self._fetching, timeout_seconds)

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
            self._changed.wait_for(lambda: self._closed or (self._wishes and not self._demands))
            if self._closed:
                return []
            session, keys = self._wishes.popitem(last=False)
            if keys[_BATCH_BLOCKS:]:
                self._wishes[session] = keys[_BATCH_BLOCKS:]  # sessions take turns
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
