"""The warm and cold tiers as one. Blocks land in RAM, and a thread copies them to disk behind the writers."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from evoke_dist.api.results import Tier
from evoke_dist.blocks.format import Buffer, key_of, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import StoreError
from evoke_dist.store.tiers.cold import ColdTier
from evoke_dist.store.tiers.warm import Extent, WarmTier

_TICKET_BYTES = 16  # no key is this long
_COMMIT_BYTES = 16 << 20
_GATHER_SECONDS = 0.2  # a sync costs the same for one block as for many

T = TypeVar("T")


class Place(NamedTuple):
    tier: Tier  # that had the block
    extent: Extent | None
    in_file: bool  # or in the arena


class Tiers:
    def __init__(self, warm: WarmTier, cold: ColdTier) -> None:
        self.warm, self.cold = warm, cold
        self._lock = threading.Lock()  # of the warm tier and _unsaved
        self._saving, self._promoting = threading.Lock(), threading.Lock()
        self._unsaved: dict[BlockKey, None] = {}  # warm blocks that are not cold yet, oldest first
        self._promotions = deque[BlockKey]()
        self._arrived, self._closing = threading.Event(), threading.Event()
        self._readers = ThreadPoolExecutor(4, "evoke-disk")
        self._saver = threading.Thread(target=self._save_behind, name="evoke-cold", daemon=True)
        self._arrived.set()
        self._saver.start()

    def put(self, block: Buffer) -> None:
        """Waits for the disk only when the warm tier is full of unsaved blocks."""
        key = key_of(block)
        if key is None:
            raise StoreError("a block has no valid header, or is of a newer format")
        while len(block) <= self.warm.limit_bytes:
            with self._lock:
                self._unsaved.pop(key, None)
                if self.warm.put(key, block, self._unsaved):
                    self._unsaved[key] = None
                    return self._arrived.set()
            self._save_some()
        self.cold.put({key: block})

    def reserve(self, size_bytes: int) -> tuple[BlockKey, Extent | None]:
        """Room in the arena for a writer on this host, if there is any. Unless committed, it is evicted in time."""
        ticket = BlockKey(os.urandom(_TICKET_BYTES))
        with self._lock:
            return ticket, self.warm.allocate(ticket, size_bytes, self._unsaved)

    def commit(self, ticket: BlockKey) -> bool:
        """False if the room was given to another block meanwhile."""
        with self._lock:
            if len(ticket) != _TICKET_BYTES or ticket not in self.warm or not (key := key_of(self.warm.view(ticket))):
                return False
            self.warm.rename(ticket, key)
            self._unsaved[key] = None
        self._arrived.set()
        return True

    def keeps(self, key: BlockKey) -> bool:
        """Whether the block is on disk or on its way there. Unlike `has`, this is no use of it."""
        return key in self._unsaved or key in self.cold

    def saved_keys(self) -> list[BlockKey]:
        self.flush()
        return self.cold.unused_for(-math.inf)

    def remove(self, keys: list[BlockKey]) -> None:
        """Spares any that has just been written again."""
        with self._saving, self._promoting:
            with self._lock:
                keys = [key for key in keys if key not in self._unsaved]
                for key in keys:
                    self.warm.remove(key)
            if keys:
                self.cold.remove(keys)

    def has(self, key: BlockKey) -> bool:
        with self._lock:
            return (self.warm.find(key) is not None) | self.cold.touch(key)

    def read(self, key: BlockKey, copy: Callable[[Tier, Buffer], T]) -> T | None:
        """Calls `copy` while the block's bytes are valid."""
        with self._lock:
            if self.warm.find(key):
                self.cold.touch(key)
                return copy("warm", self.warm.view(key))

        def promote(block: Buffer) -> T:
            with self._lock:
                if key in self.cold and not self.warm.find(key):
                    self.warm.put(key, block, self._unsaved)
            self._arrived.set()
            return copy("cold", block)

        return self.cold.read(key, promote) if self.cold.touch(key) else None

    def locate(self, keys: list[BlockKey], reads_file: bool = False) -> list[Place | None]:
        """Where each block lies for now. One that its reader takes from the file is brought into the arena later."""
        cold = self.cold.extents([key for key in keys if key not in self.warm])
        direct = {key: extent for key, extent in cold.items() if reads_file and extent.offset and self.cold.touch(key)}

        def tier_of(key: BlockKey) -> Tier | None:
            return "cold" if key in direct else self.read(key, lambda tier, _: tier)

        tiers = list((self._readers.map if len(cold) > len(direct) + 1 else map)(tier_of, keys))
        if direct:
            self._promotions.extend(direct)
            self._arrived.set()
        with self._lock:
            return [
                tier and Place(tier, direct.get(key) or self.warm.find(key), key in direct)
                for key, tier in zip(keys, tiers, strict=True)
            ]

    def stat(self, keys: list[BlockKey]) -> list[Place | None]:
        """Where each block is, without moving or using it."""
        cold = {key: Place("cold", extent, True) for key, extent in self.cold.extents(keys).items()}
        with self._lock:
            return [Place("warm", extent, False) if (extent := self.warm.peek(key)) else cold.get(key) for key in keys]

    def cool(self, keys: list[BlockKey]) -> None:
        self.flush()
        cooled = set(keys)
        with self._promoting, self._lock:
            self._promotions = deque(key for key in list(self._promotions) if key not in cooled)
            for key in cooled.difference(self._unsaved):
                if key in self.cold:
                    self.warm.remove(key)

    def verify(self, removes: bool) -> tuple[int, list[BlockKey]]:
        """The number of blocks, and those of which a copy is damaged. A sound copy in RAM mends the disk's."""
        keys, damaged = self.saved_keys(), []
        for key in keys:
            with self._lock:
                in_memory = key in self.warm and unpack(key, self.warm.view(key)) is None
                if in_memory and removes and key not in self._unsaved:
                    self.warm.remove(key)
                    self.cold.damaged_blocks += 1
            on_disk = self.cold.is_damaged(key, removes)
            with self._lock:
                if on_disk and removes and key in self.warm:
                    self._unsaved[key] = None
            damaged += [key] * (in_memory or on_disk)
        self.flush()
        return len(keys), damaged

    def flush(self) -> None:
        while self._save_some():
            pass

    def close(self) -> None:
        self._closing.set()
        self._arrived.set()
        self._saver.join()
        self._readers.shutdown()
        self.flush()
        self.cold.close()
        self.warm.close()

    def _save_behind(self) -> None:
        while self._arrived.wait() and not self._closing.wait(_GATHER_SECONDS):
            self._arrived.clear()
            self.flush()
            self._promote()
            self.warm.prepare()
            if self._closing.is_set():
                return

    def _promote(self) -> None:
        while not self._closing.is_set():
            with self._promoting:
                if not self._promotions:
                    return
                self.read(self._promotions.popleft(), lambda tier, _: tier)

    def _save_some(self) -> bool:
        with self._saving:
            batch: dict[BlockKey, bytes] = {}
            room = min(_COMMIT_BYTES, self.cold.limit_bytes // 8)
            with self._lock:
                for key in self._unsaved:
                    batch[key] = bytes(self.warm.view(key))
                    if (room := room - len(batch[key])) <= 0:
                        break
            if batch:
                self.cold.put(batch)
            with self._lock:
                for key in batch:
                    self._unsaved.pop(key, None)
            return bool(batch)
