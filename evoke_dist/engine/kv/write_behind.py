"""The store as the engine uses it: writes go behind the computation, and reads see the writes still on their way."""

import itertools
import logging
import threading
from collections.abc import Iterable, Sequence

from evoke_dist.blocks.format import HEADER_BYTES, pack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.prefetch_buffer import Prefetcher
from evoke_dist.errors import UnavailableError
from evoke_dist.store.interface import Storage
from evoke_dist.transport.interface import Deliver

_QUEUE_BYTES = 64 << 20
_BATCH_BLOCKS = 16
_WAIT_SECONDS = 300.0
_log = logging.getLogger(__name__)


class Backing:
    def __init__(self, storage: Storage, prefetch_bytes: int, queue_bytes: int = _QUEUE_BYTES) -> None:
        self.storage = storage
        self.prefetcher = Prefetcher(storage, prefetch_bytes)
        self.queued_bytes = 0
        self._limit_bytes = queue_bytes
        self._queue: dict[BlockKey, bytearray] = {}  # a block stays here until the store has it
        self._changed = threading.Condition()
        self._closed = False
        self._writer = threading.Thread(target=self._write_behind, name="evoke-write", daemon=True)
        self._writer.start()

    def save(self, key: BlockKey, payload: memoryview) -> None:
        """Waits while the queue is full."""
        block = pack(key, payload)
        with self._changed:
            if not self._changed.wait_for(
                lambda: not self._queue or self.queued_bytes + len(block) <= self._limit_bytes, _WAIT_SECONDS
            ):
                raise UnavailableError(f"the store took no block in {_WAIT_SECONDS:g} s")
            if key not in self._queue:
                self._queue[key] = block
                self.queued_bytes += len(block)
                self._changed.notify_all()

    def wait_for(self, keys: Iterable[BlockKey]) -> None:
        """Returns once none of these is still on its way to the store."""
        awaited = set(keys)
        with self._changed:
            if not self._changed.wait_for(lambda: awaited.isdisjoint(self._queue), _WAIT_SECONDS):
                raise UnavailableError(f"the store did not take the new blocks in {_WAIT_SECONDS:g} s")

    def flush(self) -> None:
        self.wait_for(self._queue.copy())

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]:
        queued = {key for key in keys if key in self._queue}
        return queued | self.storage.has([key for key in keys if key not in queued])

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> list[BlockKey]:
        """Returns the keys that had been prefetched."""
        remote, prefetched = [], []
        with self.prefetcher.giving_way():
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
        """Writes out what is queued."""
        self.prefetcher.close()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._writer.join(_WAIT_SECONDS)

    def _write_behind(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                batch = dict(itertools.islice(self._queue.items(), _BATCH_BLOCKS))
            if not batch:
                return
            try:
                self.storage.put(list(batch.values()))
            except Exception:  # this thread must outlive any failure; the blocks can be recomputed
                _log.exception("%d blocks were not stored", len(batch))
            with self._changed:
                self.queued_bytes -= sum(len(self._queue.pop(key)) for key in batch)
                self._changed.notify_all()
            del batch
