"""Queues new blocks and writes them to the store in the background. Reads also see the queued blocks."""

import itertools
import logging
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.blocks.format import HEADER_BYTES, Buffer, pack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.prefetcher import Prefetcher
from evoke_dist.store.interface import Storage
from evoke_dist.transport.interface import Deliver

WRITE_SECONDS = 300.0
STALLED = f"the store accepted no block for {WRITE_SECONDS:g} s"

_QUEUE_BYTES = 64 << 20
_BATCH_BLOCKS = 16
_WARNING_SECONDS = 10.0  # so that one long document does not flood the event log
_log = logging.getLogger(__name__)


class WriteBehindStore:
    """Thread-safe. `offer` and `pending` never block: they return a future that completes after the next write."""

    def __init__(self, storage: Storage, prefetch_bytes: int, queue_bytes: int = _QUEUE_BYTES) -> None:
        self.storage = storage
        self.prefetcher = Prefetcher(storage, prefetch_bytes)
        self.queued_bytes = self.unstored_blocks = 0
        self._limit_bytes = queue_bytes
        self._queue: dict[BlockKey, Buffer] = {}  # a block stays here until the store has it
        self._next_write = Future[None]()
        self._changed = threading.Condition()
        self._closed = False
        self._writer = threading.Thread(target=self._write_behind, name="evoke-write", daemon=True)
        self._writer.start()

    def offer(self, key: BlockKey, block: Buffer) -> Future[None] | None:
        """Queues a packed block and returns None. If the queue is full, try again after the returned future."""
        with self._changed:
            if key not in self._queue:
                if self._queue and self.queued_bytes + len(block) > self._limit_bytes:
                    return self._next_write
                self._queue[key] = block
                self.queued_bytes += len(block)
                self._changed.notify()
            return None

    def pending(self, keys: set[BlockKey]) -> Future[None] | None:
        """Returns None if none of these blocks is queued. Otherwise, ask again after the returned future."""
        with self._changed:
            return None if keys.isdisjoint(self._queue) else self._next_write

    def save(self, key: BlockKey, payload: memoryview) -> None:
        """Blocks while the queue is full."""
        block = pack(key, payload)
        while write := self.offer(key, block):
            _wait_for(write)

    def flush(self, keys: Iterable[BlockKey] | None = None) -> None:
        """Blocks until these blocks, or all that are queued now, have been written."""
        awaited = set(self._queue.copy() if keys is None else keys)
        while write := self.pending(awaited):
            _wait_for(write)

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]:
        queued = {key for key in keys if key in self._queue}
        return queued | self.storage.has([key for key in keys if key not in queued])

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> list[BlockKey]:
        """Delivers the blocks that can be found. Returns the keys of those that had been prefetched."""
        remote, prefetched = [], []
        with self.prefetcher.paused():
            for key in keys:
                if (block := self._queue.get(key)) is not None:
                    deliver(key, "warm", memoryview(block)[HEADER_BYTES:])
                elif staged := self.prefetcher.staged(key):
                    deliver(key, staged[0], memoryview(staged[1]))
                    prefetched.append(key)
                else:
                    remote.append(key)
            self.storage.get(remote, deliver)
        self.prefetcher.used(prefetched)
        return prefetched

    def close(self) -> None:
        """Writes out the queued blocks."""
        self.prefetcher.close()
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.join(WRITE_SECONDS)

    def _write_behind(self) -> None:
        warn_at = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                batch = dict(itertools.islice(self._queue.items(), _BATCH_BLOCKS))
            if not batch:
                return
            try:
                self.storage.put(list(batch.values()))
            except Exception as error:  # this thread must survive any failure; the blocks can be recomputed
                self.unstored_blocks += len(batch)
                if time.monotonic() >= warn_at:
                    warn_at, is_bug = time.monotonic() + _WARNING_SECONDS, not isinstance(error, EvokeError)
                    _log.warning("%s; unstored blocks are recomputed when needed", error, exc_info=is_bug)
            with self._changed:
                self.queued_bytes -= sum(len(self._queue.pop(key)) for key in batch)
                written, self._next_write = self._next_write, Future()
            written.set_result(None)
            del batch


def _wait_for(write: Future[None]) -> None:
    if not wait([write], WRITE_SECONDS).done:
        raise UnavailableError(STALLED)
