"""The cold tier: one LMDB value a block, the least recently used leaving first."""

import contextlib
import logging
import shutil
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import lmdb

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store.disk.database import DATA_FILE, FAILURES, PAGE_BYTES, is_broken, open_database, place_of
from evoke_dist.store.tiers.warm import Extent
from evoke_dist.transport.block_file import BlockFile

_USE = struct.Struct("<Qd")
_SPARED_DISK_BYTES = 32 << 20  # for the logs, which may be on the same disk
_log = logging.getLogger(__name__)

T = TypeVar("T")


class Use(NamedTuple):
    disk_bytes: int
    touched: float  # seconds since 1970


class ColdTier:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.damaged_blocks, self.broken = 0, False
        self._environment, self._blocks, self._uses_table = open_database(folder, limit_bytes, "blocks", "uses")
        self.path = folder.absolute() / DATA_FILE
        self._file = BlockFile(self.path, on_disk=True)
        self._page_bytes = self._environment.stat()["psize"]
        self._writing = threading.RLock()  # held across a commit
        self._counting = threading.Lock()  # held only for bookkeeping, so that reads never wait for the disk
        with self._environment.begin(self._uses_table) as transaction:
            uses = [
                (BlockKey(key), Use(*_USE.unpack(use))) for key, use in transaction.cursor() if len(use) == _USE.size
            ]
        self._uses = OrderedDict(sorted(uses, key=lambda item: item[1].touched))
        self._extents: dict[BlockKey, Extent] = {}  # LMDB never moves a value that has pages of its own
        self._find(list(self._uses))
        self._touched: set[BlockKey] = set()  # since the last commit
        self.used_bytes = sum(use.disk_bytes for use in self._uses.values())
        self._evict_to(limit_bytes)

    def __len__(self) -> int:
        return len(self._uses)

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._uses

    def unused_for(self, seconds: float) -> list[BlockKey]:
        since = time.time() - seconds
        with self._counting:
            return [key for key, use in self._uses.items() if use.touched <= since]

    def touch(self, key: BlockKey) -> bool:
        """Whether the block is here. Counts as a use."""
        with self._counting:
            if key not in self._uses:
                return False
            self._uses[key] = self._uses.pop(key)._replace(touched=time.time())
            self._touched.add(key)
            return True

    def extents(self, keys: Iterable[BlockKey]) -> dict[BlockKey, Extent]:
        """Where the blocks lie in the file for now. The offset is 0 for one too small to have pages of its own."""
        return {key: extent for key in keys if (extent := self._extents.get(key))}

    def get(self, key: BlockKey) -> bytes | None:
        return self.read(key, bytes)

    def read(self, key: BlockKey, copy: Callable[[Buffer], T]) -> T | None:
        """Calls `copy` while the bytes are valid. A damaged block is counted and removed. This is no use of it."""
        if (copied := self.peek(key, copy)) is None:
            self.is_damaged(key, removes=True)
        return copied

    def is_damaged(self, key: BlockKey, removes: bool) -> bool:
        with self._writing:  # or a block that is being written again would seem so
            damaged = key in self and self.peek(key, len) is None
            if damaged and removes:
                self.damaged_blocks += 1
                _log.warning("block %s is damaged on disk, and was removed", key.hex())
                self.remove([key])
            return damaged

    def peek(self, key: BlockKey, copy: Callable[[Buffer], T]) -> T | None:
        """As `read`, but it leaves a damaged block where it is."""
        if (extent := self._extents.get(key)) is None:
            return None
        if extent.offset:
            with self._file.read(*extent) as block:
                return None if unpack(key, block) is None else copy(block)
        with contextlib.suppress(*FAILURES), self._environment.begin(self._blocks) as transaction:
            if unpack(key, small := transaction.get(key, b"")) is not None:
                return copy(small)
        return None

    def put(self, blocks: Mapping[BlockKey, Buffer]) -> None:
        """Durable on return. KV is only a cache, so blocks that the limit or the disk cannot take are dropped."""
        sizes = {key: (len(block) // PAGE_BYTES + 1) * PAGE_BYTES for key, block in blocks.items()}
        while sum(sizes.values()) > self.limit_bytes:
            del sizes[next(iter(sizes))]
        with self._writing:
            target_bytes = self.limit_bytes - sum(sizes.values())
            if sizes and shutil.disk_usage(self.path).free < sum(sizes.values()) + _SPARED_DISK_BYTES:
                target_bytes = min(target_bytes, self.used_bytes - sum(sizes.values()))  # the file must not grow
                if target_bytes < 0:
                    return _log.warning("the disk is nearly full: the cold tier dropped %d blocks", len(sizes))
            while True:
                self._evict_to(target_bytes)
                try:
                    return self._commit(blocks, sizes)
                except lmdb.MapFullError:  # fragmented
                    if self.used_bytes == 0:
                        return _log.warning("the cold tier's map is too small for %d blocks", len(sizes))
                    target_bytes = self.used_bytes * 3 // 4
                except FAILURES as error:
                    self.broken |= is_broken(error)
                    return _log.warning("the cold tier dropped %d blocks: %s", len(sizes), error)

    def remove(self, keys: Iterable[BlockKey]) -> None:
        with self._writing:
            keys = self._uses.keys() & keys
            try:
                with self._environment.begin(write=True) as transaction:
                    for key in keys:
                        transaction.delete(key, db=self._blocks)
                        transaction.delete(key, db=self._uses_table)
                with self._environment.begin(write=True) as transaction:  # freed pages are reusable one commit later
                    transaction.put(b"removed", struct.pack("<d", time.time()))
            except FAILURES as error:
                self.broken |= is_broken(error)
                _log.warning("the cold tier could not remove %d blocks: %s", len(keys), error)
            with self._counting:
                for key in keys:
                    self.used_bytes -= self._uses.pop(key).disk_bytes
                    self._extents.pop(key, None)

    def close(self) -> None:
        if not self.broken:
            self.put({})
        self._environment.close()
        self._file.close()

    def _commit(self, blocks: Mapping[BlockKey, Buffer], sizes: dict[BlockKey, int]) -> None:
        new = {key: Use(size, time.time()) for key, size in sizes.items()}
        with self._counting:
            changed = {key: self._uses[key] for key in self._touched if key in self._uses} | new
            self._touched.clear()
        with self._environment.begin(write=True) as transaction:
            for key in new:
                transaction.put(key, blocks[key], db=self._blocks)
            for key, use in changed.items():
                transaction.put(key, _USE.pack(*use), db=self._uses_table)
        self._find(list(new))
        with self._counting:
            for key, use in new.items():
                self.used_bytes += use.disk_bytes - self._uses.pop(key, Use(0, 0)).disk_bytes
                self._uses[key] = use

    def _find(self, keys: list[BlockKey]) -> None:
        file_bytes = self.path.stat().st_size
        with contextlib.suppress(*FAILURES), self._environment.begin(self._blocks, buffers=True) as transaction:
            cursor = transaction.cursor()
            for key in sorted(keys):
                offset, size_bytes = place_of(cursor, key, self._page_bytes)
                if 0 < size_bytes <= file_bytes - (offset or 0):
                    self._extents[key] = Extent(offset or 0, size_bytes)

    def _evict_to(self, target_bytes: int) -> None:
        victims, excess = [], self.used_bytes - target_bytes
        with self._counting:
            for key, use in self._uses.items():
                if excess <= 0:
                    break
                victims.append(key)
                excess -= use.disk_bytes
        if victims:
            self.remove(victims)
