"""The warm and cold tiers as one write-back cache. New blocks go to RAM, and a thread copies them to disk."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from evoke_client.api.results import Tier
from evoke_client.errors import DiskError, StoreError
from evoke_dist.blocks.format import Buffer, key_of, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store.tiers.cold import ColdTier
from evoke_dist.store.tiers.warm import WarmTier
from evoke_dist.transport.block_file import Extent

_TICKET_BYTES = 16  # differs from the length of a key, so a ticket is never mistaken for one
_COMMIT_BYTES = 16 << 20
_BATCH_DELAY_SECONDS = 0.2  # wait for more blocks, since one fsync covers the whole batch

T = TypeVar("T")


class BlockLocation(NamedTuple):
    tier: Tier  # where the block was found
    extent: Extent | None
    in_file: bool  # whether `extent` is in the cold tier's file or in the warm arena


class TieredCache:
    def __init__(self, warm: WarmTier, cold: ColdTier) -> None:
        self.warm, self.cold = warm, cold
        self._lock = threading.Lock()  # guards the warm tier and _dirty
        self._writing_back, self._promoting = threading.Lock(), threading.Lock()
        self._dirty: dict[BlockKey, None] = {}  # warm blocks that are not on disk yet, oldest first
        self._promotions = deque[BlockKey]()
        self._has_work, self._closing = threading.Event(), threading.Event()
        self._readers = ThreadPoolExecutor(4, "evoke-disk")
        self._writer = threading.Thread(target=self._write_back_loop, name="evoke-cold", daemon=True)
        self._has_work.set()
        self._writer.start()

    def put(self, block: Buffer) -> None:
        """Stores a block. It waits for the disk only when the warm tier is full of dirty blocks."""
        key = key_of(block)
        if key is None:
            raise StoreError("cannot store a block: its header is invalid, or has a newer format")
        while len(block) <= self.warm.limit_bytes:
            with self._lock:
                self._dirty.pop(key, None)
                if self.warm.put(key, block, self._dirty):
                    self._dirty[key] = None
                    return self._has_work.set()
            self._write_back_batch()
        self.cold.put({key: block})

    def reserve(self, size_bytes: int) -> tuple[BlockKey, Extent | None]:
        """Reserves arena space for a writer on this host. A reservation that is not committed is evicted in time."""
        ticket = BlockKey(os.urandom(_TICKET_BYTES))
        with self._lock:
            return ticket, self.warm.allocate(ticket, size_bytes, self._dirty)

    def commit(self, ticket: BlockKey) -> bool:
        """Turns a reservation into a block. Returns False if the reservation was evicted or holds no valid block."""
        with self._lock:
            if len(ticket) != _TICKET_BYTES or ticket not in self.warm or not (key := key_of(self.warm.view(ticket))):
                return False
            self.warm.rename(ticket, key)
            self._dirty[key] = None
        self._has_work.set()
        return True

    def keeps(self, key: BlockKey) -> bool:
        """Whether the block is on disk or queued for it. Unlike `has`, this does not mark it as recently used."""
        return key in self._dirty or key in self.cold

    def saved_keys(self) -> list[BlockKey]:
        self.flush()
        return self.cold.unused_for(-math.inf)

    def unsaved_keys(self) -> list[BlockKey]:
        """Of the warm blocks that the cold tier has evicted, or had no room for."""
        with self._lock:
            return [key for key in self.warm if len(key) != _TICKET_BYTES and not self.keeps(key)]

    def remove(self, keys: list[BlockKey]) -> None:
        """Like `erase`, but keeps the dirty blocks: those have just been written again."""
        self.erase([key for key in keys if key not in self._dirty])

    def erase(self, keys: list[BlockKey]) -> list[BlockKey]:
        """Returns the keys that either tier had. Raises DiskError if a removed block is still in the file."""
        with self._writing_back:
            found = [key for key in keys if key in self.warm or key in self.cold]
            is_deleted = self.cold.remove(found)  # first, so that no read can promote a block again
            for key in found:
                with self._lock:
                    self._dirty.pop(key, None)
                    self.warm.erase(key)
        if not is_deleted:
            raise DiskError(f"cannot remove blocks from {self.cold.path}: the disk is full or failing")
        return found

    def has(self, key: BlockKey) -> bool:
        with self._lock:
            return (self.warm.find(key) is not None) | self.cold.touch(key)

    def read(self, key: BlockKey, copy: Callable[[Tier, Buffer], T]) -> T | None:
        """Returns `copy(tier, block)`, or None on a miss. The block's bytes are valid only during that call."""
        with self._lock:
            if self.warm.find(key):
                self.cold.touch(key)
                return copy("warm", self.warm.view(key))

        def promote(block: Buffer) -> T:
            with self._lock:
                if key in self.cold and not self.warm.find(key):
                    self.warm.put(key, block, self._dirty)
            self._has_work.set()
            return copy("cold", block)

        return self.cold.read(key, promote) if self.cold.touch(key) else None

    def locate(self, keys: list[BlockKey], reads_file: bool = False) -> list[BlockLocation | None]:
        """Returns each block's current location. Cold blocks are promoted first, or afterwards if `reads_file`."""
        cold = self.cold.extents([key for key in keys if key not in self.warm])
        direct = {key: extent for key, extent in cold.items() if reads_file and extent.offset and self.cold.touch(key)}

        def tier_of(key: BlockKey) -> Tier | None:
            return "cold" if key in direct else self.read(key, lambda tier, _: tier)

        tiers = list((self._readers.map if len(cold) > len(direct) + 1 else map)(tier_of, keys))
        if direct:
            self._promotions.extend(direct)
            self._has_work.set()
        with self._lock:
            return [
                tier and BlockLocation(tier, direct.get(key) or self.warm.find(key), key in direct)
                for key, tier in zip(keys, tiers, strict=True)
            ]

    def stat(self, keys: list[BlockKey]) -> list[BlockLocation | None]:
        """Returns each block's location, without promoting the block or marking it as recently used."""
        cold = {key: BlockLocation("cold", extent, True) for key, extent in self.cold.extents(keys).items()}
        with self._lock:
            warm = {key: BlockLocation("warm", extent, False) for key in keys if (extent := self.warm.peek(key))}
        return [warm.get(key) or cold.get(key) for key in keys]

    def cool(self, keys: list[BlockKey]) -> None:
        """Drops the blocks from the warm tier, once they are on disk."""
        self.flush()
        cooled = set(keys)
        with self._promoting, self._lock:
            self._promotions = deque(key for key in list(self._promotions) if key not in cooled)
            for key in cooled.difference(self._dirty):
                if key in self.cold:
                    self.warm.remove(key)

    def verify(self, remove_damaged: bool) -> tuple[int, list[BlockKey]]:
        """Returns the block count and the damaged keys. An intact warm copy replaces a removed cold one."""
        keys, damaged = self.saved_keys(), []
        for key in keys:
            with self._lock:
                in_memory = key in self.warm and unpack(key, self.warm.view(key)) is None
                if in_memory and remove_damaged and key not in self._dirty:
                    self.warm.remove(key)
                    self.cold.damaged_blocks += 1
            on_disk = self.cold.is_damaged(key, remove_damaged)
            with self._lock:
                if on_disk and remove_damaged and key in self.warm:
                    self._dirty[key] = None
            damaged += [key] * (in_memory or on_disk)
        self.flush()
        return len(keys), damaged

    def flush(self) -> None:
        while self._write_back_batch():
            pass

    def close(self) -> None:
        self._closing.set()
        self._has_work.set()
        self._writer.join()
        self._readers.shutdown()
        self.flush()
        self.cold.close()
        self.warm.close()

    def _write_back_loop(self) -> None:
        while self._has_work.wait() and not self._closing.wait(_BATCH_DELAY_SECONDS):
            self._has_work.clear()
            self.flush()
            self._promote()
            self.warm.prefault()
            if self._closing.is_set():
                return

    def _promote(self) -> None:
        while not self._closing.is_set():
            with self._promoting:
                if not self._promotions:
                    return
                self.read(self._promotions.popleft(), lambda tier, _: tier)

    def _write_back_batch(self) -> bool:
        with self._writing_back:
            batch: dict[BlockKey, bytes] = {}
            room = min(_COMMIT_BYTES, self.cold.limit_bytes // 8)
            with self._lock:
                for key in self._dirty:
                    batch[key] = bytes(self.warm.view(key))
                    if (room := room - len(batch[key])) <= 0:
                        break
            if batch:
                self.cold.put(batch)
            with self._lock:
                for key in batch:
                    self._dirty.pop(key, None)
            return bool(batch)
