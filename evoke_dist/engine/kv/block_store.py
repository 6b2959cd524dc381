"""The store as requests use it. A request that waits here can be cancelled at any time."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

from evoke_client.api.results import Tier
from evoke_client.errors import UnavailableError
from evoke_dist.blocks.format import Buffer, pack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.kv.write_behind import STALLED, WRITE_SECONDS, WriteBehindStore
from evoke_dist.engine.scheduler.needs import Lane, Offload, Wait
from evoke_dist.transport.interface import Deliver


class BlockStore:
    def __init__(self, store: WriteBehindStore) -> None:
        self._store = store

    async def has_all(self, keys: Sequence[BlockKey]) -> bool:
        return await self.has(keys) >= set(keys)

    async def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]:
        return await Offload(Lane.STORE, lambda: self._store.has(keys), abandonable=True)

    async def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> list[BlockKey]:
        """Returns the keys that had been prefetched. `deliver` runs on workers, and never after this call has ended."""
        if not keys:
            return []
        gate = _Gate(deliver)
        try:
            return await Offload(Lane.STORE, lambda: self._store.get(keys, gate.deliver), abandonable=True)
        finally:
            gate.close()

    async def put(self, key: BlockKey, payload: bytes) -> None:
        await self.put_packed(key, pack(key, payload))

    async def put_packed(self, key: BlockKey, block: Buffer) -> None:
        while write := self._store.offer(key, block):
            await _wait_for(write)

    async def flush(self, keys: Iterable[BlockKey]) -> None:
        """Waits until none of these blocks is queued."""
        awaited = set(keys)
        while write := self._store.pending(awaited):
            await _wait_for(write)


async def _wait_for(write: Future[None]) -> None:
    if not await Wait(write, WRITE_SECONDS):
        raise UnavailableError(STALLED)


class _Gate:
    """Stops an abandoned read from writing into pages that have been given to another request."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver, self._changed = deliver, threading.Condition()
        self._copying, self._closed = 0, False

    def deliver(self, key: BlockKey, tier: Tier, payload: memoryview) -> None:
        with self._changed:
            if self._closed:
                return
            self._copying += 1
        try:
            self._deliver(key, tier, payload)
        finally:
            with self._changed:
                self._copying -= 1
                self._changed.notify()

    def close(self) -> None:
        """Waits only for the copies in memory that have already begun."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._copying)
