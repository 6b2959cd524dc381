"""The cold tier: an LRU cache of blocks on disk. Each block is one LMDB value."""

import contextlib
import logging
import shutil
import struct
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import lmdb

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import SPACE_BYTES, BlockKey
from evoke_dist.store.disk.database import LMDB_ERRORS, Database, locate_value
from evoke_dist.transport.block_file import BlockFile, Extent

TABLES = _BLOCKS, _USES = "blocks", "uses"
_PAGE_BYTES = 4096  # a block's size on disk is rounded up to this
_USAGE = struct.Struct("<Qd")
_RESERVED_DISK_BYTES = 32 << 20  # left free for the logs, which may be on the same disk
_log = logging.getLogger(__name__)

T = TypeVar("T")


class Usage(NamedTuple):
    disk_bytes: int
    touched: float  # Unix time of the last use


class ColdTier:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.damaged_blocks = 0
        self.database = Database(folder, limit_bytes, *TABLES)
        self.path = self.database.path
        self._file = BlockFile(self.path, on_disk=True)
        self._write_lock = self.database.write_lock
        self._index_lock = threading.Lock()  # held only for bookkeeping, so that reads never wait for the disk
        with self.database.reading() as transaction:
            uses = [
                (BlockKey(key), Usage(*_USAGE.unpack(use)))
                for key, use in transaction.cursor(self.database.tables[_USES])
                if len(use) == _USAGE.size
            ]
        self._uses = OrderedDict(sorted(uses, key=lambda item: item[1].touched))
        self._extents: dict[BlockKey, Extent] = {}  # safe to cache: LMDB never moves a value on overflow pages
        self._index_extents(list(self._uses))
        self._touched: set[BlockKey] = set()  # blocks used since the last commit
        self._undeleted: set[BlockKey] = set()  # removed blocks that a failed commit has left in the file
        self.used_bytes = sum(use.disk_bytes for use in self._uses.values())
        self._evict_to(limit_bytes)

    def __len__(self) -> int:
        return len(self._uses)

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._uses

    def unused_for(self, seconds: float) -> list[BlockKey]:
        since = time.time() - seconds
        with self._index_lock:
            return [key for key, use in self._uses.items() if use.touched <= since]

    def bytes_by_space(self) -> Counter[str]:
        """Key spaces are named by their keys' prefix, in hex."""
        with self._index_lock:
            uses, sizes = list(self._uses.items()), Counter[str]()
        for key, use in uses:
            sizes[key[:SPACE_BYTES].hex()] += use.disk_bytes
        return sizes

    def touch(self, key: BlockKey) -> bool:
        """Marks the block as recently used. Returns False if it is not in this tier."""
        with self._index_lock:
            if key not in self._uses:
                return False
            self._uses[key] = self._uses.pop(key)._replace(touched=time.time())
            self._touched.add(key)
            return True

    def extents(self, keys: Iterable[BlockKey]) -> dict[BlockKey, Extent]:
        """Returns each block's extent in the file. A small block that shares an LMDB page has offset 0."""
        return {key: extent for key in keys if (extent := self._extents.get(key))}

    def get(self, key: BlockKey) -> bytes | None:
        return self.read(key, bytes)

    def read(self, key: BlockKey, copy: Callable[[Buffer], T]) -> T | None:
        """Returns `copy(block)`, without marking the block as used. A damaged block is counted and removed."""
        if (copied := self._read_checked(key, copy)) is None:
            self.is_damaged(key, remove=True)
        return copied

    def is_damaged(self, key: BlockKey, remove: bool) -> bool:
        with self._write_lock:  # otherwise a block that is being rewritten could look damaged
            damaged = key in self and self._read_checked(key, len) is None
            if damaged and remove:
                self.damaged_blocks += 1
                _log.warning("block %s is damaged on disk, and was removed", key.hex())
                self.remove([key])
            return damaged

    def _read_checked(self, key: BlockKey, copy: Callable[[Buffer], T]) -> T | None:
        """Returns `copy(block)`, or None if the block is missing or fails its checksum."""
        if (extent := self._extents.get(key)) is None:
            return None
        if extent.offset:
            with self._file.read(*extent) as block:
                return None if unpack(key, block) is None else copy(block)
        small = b""
        with contextlib.suppress(*LMDB_ERRORS), self.database.reading() as transaction:
            small = transaction.get(key, b"", db=self.database.tables[_BLOCKS])
        return None if unpack(key, small) is None else copy(small)

    def put(self, blocks: Mapping[BlockKey, Buffer]) -> None:
        """Returns once the blocks are durable. KV is only a cache, so blocks that do not fit are dropped."""
        sizes = {key: (len(block) // _PAGE_BYTES + 1) * _PAGE_BYTES for key, block in blocks.items()}
        while sum(sizes.values()) > self.limit_bytes:
            del sizes[next(iter(sizes))]
        with self._write_lock:
            target_bytes = self.limit_bytes - sum(sizes.values())
            if sizes and shutil.disk_usage(self.path).free < sum(sizes.values()) + _RESERVED_DISK_BYTES:
                target_bytes = min(target_bytes, self.used_bytes - sum(sizes.values()))  # the file must not grow
                if target_bytes < 0:
                    return _log.warning("the disk is nearly full: the cold tier dropped %d blocks", len(sizes))
            while True:
                self._evict_to(target_bytes)
                try:
                    return self._commit(blocks, sizes)
                except lmdb.MapFullError:  # the map is fragmented: evict more, and try again
                    if self.used_bytes == 0:
                        return _log.warning("the cold tier's map is too small for %d blocks", len(sizes))
                    target_bytes = self.used_bytes * 3 // 4
                except LMDB_ERRORS as error:
                    return _log.warning("the cold tier dropped %d blocks: %s", len(sizes), error)

    def remove(self, keys: Iterable[BlockKey]) -> bool:
        """Returns False if removed blocks are still in the file. They are not served, and the next call tries again."""
        with self._write_lock:
            with self._index_lock:
                for key in self._uses.keys() & keys:
                    self.used_bytes -= self._uses.pop(key).disk_bytes
                    self._extents.pop(key, None)
                    self._undeleted.add(key)
            try:
                if self._undeleted:
                    self._delete()
            except LMDB_ERRORS as error:
                _log.warning("the cold tier could not remove %d blocks: %s", len(self._undeleted), error)
            return not self._undeleted

    def close(self) -> None:
        if not self.database.broken:
            self.remove([])
            self.put({})
        self.database.close()
        self._file.close()

    def _delete(self) -> None:
        with self.database.writing() as transaction:
            for key in self._undeleted:
                for table in self.database.tables.values():
                    transaction.delete(key, db=table)
        self._undeleted.clear()
        with self.database.writing() as transaction:  # LMDB reuses pages one commit later
            transaction.put(b"removed", struct.pack("<d", time.time()))

    def _commit(self, blocks: Mapping[BlockKey, Buffer], sizes: dict[BlockKey, int]) -> None:
        new = {key: Usage(size, time.time()) for key, size in sizes.items()}
        with self._index_lock:
            changed = {key: self._uses[key] for key in self._touched if key in self._uses} | new
            self._touched.clear()
        with self.database.writing() as transaction:
            for key in new:
                transaction.put(key, blocks[key], db=self.database.tables[_BLOCKS])
            for key, use in changed.items():
                transaction.put(key, _USAGE.pack(*use), db=self.database.tables[_USES])
        self._undeleted.difference_update(new)
        self._index_extents(list(new))
        with self._index_lock:
            for key, use in new.items():
                self.used_bytes += use.disk_bytes - self._uses.pop(key, Usage(0, 0)).disk_bytes
                self._uses[key] = use

    def _index_extents(self, keys: list[BlockKey]) -> None:
        file_bytes = self.path.stat().st_size
        with contextlib.suppress(*LMDB_ERRORS), self.database.reading(buffers=True) as transaction:
            cursor = transaction.cursor(self.database.tables[_BLOCKS])
            for key in sorted(keys):
                offset, size_bytes = locate_value(cursor, key, self.database.page_bytes)
                if 0 < size_bytes <= file_bytes - (offset or 0):
                    self._extents[key] = Extent(offset or 0, size_bytes)

    def _evict_to(self, target_bytes: int) -> None:
        victims, excess = [], self.used_bytes - target_bytes
        with self._index_lock:
            for key, use in self._uses.items():
                if excess <= 0:
                    break
                victims.append(key)
                excess -= use.disk_bytes
        if victims:
            self.remove(victims)
