"""The warm tier: blocks in one RAM arena, the least recently used leaving first. Not thread-safe."""

import bisect
import contextlib
import mmap
import os
import uuid
from collections import OrderedDict
from collections.abc import Container
from typing import NamedTuple

from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey

_PREPARED_BYTES = 64 << 20
_POPULATE_WRITE = 23  # Linux's MADV_POPULATE_WRITE


class Extent(NamedTuple):
    offset: int
    size_bytes: int


class WarmTier:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._descriptor = -1
        self.arena_path = self.arena_name = ""
        if hasattr(os, "memfd_create"):  # shareable, and yet gone with its last user
            self._descriptor = os.memfd_create(f"evoke-warm-{uuid.uuid4().hex}")
            os.ftruncate(self._descriptor, limit_bytes)
            self.arena_path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
            self.arena_name = os.readlink(f"/proc/self/fd/{self._descriptor}")
        self._map = mmap.mmap(self._descriptor, limit_bytes)
        self.arena = memoryview(self._map)
        self._reached_bytes = self._prepared_bytes = 0
        self._blocks: OrderedDict[BlockKey, Extent] = OrderedDict()
        self._free = [Extent(0, limit_bytes)]  # by offset, and never adjacent

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._blocks

    def find(self, key: BlockKey) -> Extent | None:
        """Counts as a use."""
        if key in self._blocks:
            self._blocks.move_to_end(key)
        return self._blocks.get(key)

    def peek(self, key: BlockKey) -> Extent | None:
        return self._blocks.get(key)

    def view(self, key: BlockKey) -> memoryview:
        """Valid until the tier next changes."""
        offset, size = self._blocks[key]
        return self.arena[offset : offset + size]

    def put(self, key: BlockKey, block: Buffer, unsaved: Container[BlockKey] = ()) -> bool:
        """False if room cannot be made without evicting a block that is not yet saved elsewhere."""
        if extent := self.allocate(key, len(block), unsaved):
            self.arena[extent.offset : extent.offset + len(block)] = block
        return extent is not None

    def allocate(self, key: BlockKey, size: int, unsaved: Container[BlockKey]) -> Extent | None:
        self.remove(key)
        if not 0 < size <= self.limit_bytes:
            return None
        hole = next((index for index, free in enumerate(self._free) if free.size_bytes >= size), None)
        while hole is None:
            oldest = next(iter(self._blocks))
            if oldest in unsaved:
                return None
            merged = self._release(oldest)
            hole = merged if self._free[merged].size_bytes >= size else None
        offset, room = self._free[hole]
        self._free[hole : hole + 1] = [Extent(offset + size, room - size)] if room > size else []
        self._blocks[key] = Extent(offset, size)
        self.used_bytes += size
        self._reached_bytes = max(self._reached_bytes, offset + size)
        return self._blocks[key]

    def rename(self, old: BlockKey, new: BlockKey) -> None:
        self.remove(new)
        self._blocks[new] = self._blocks.pop(old)

    def prepare(self) -> None:
        """Has the system provide the next pages now, which is most of what a write would cost. Any thread may."""
        end = min(self._reached_bytes + _PREPARED_BYTES, self.limit_bytes)
        with contextlib.suppress(OSError):  # before Linux 5.14, and elsewhere
            while self._descriptor >= 0 and self._prepared_bytes < end:
                self._map.madvise(_POPULATE_WRITE, self._prepared_bytes, 1 << 20)
                self._prepared_bytes += 1 << 20

    def remove(self, key: BlockKey) -> None:
        if key in self._blocks:
            self._release(key)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _release(self, key: BlockKey) -> int:
        """Returns the index of the free extent that the block's bytes became part of."""
        start, size = self._blocks.pop(key)
        self.used_bytes -= size
        end, index = start + size, bisect.bisect(self._free, (start,))
        if index < len(self._free) and self._free[index].offset == end:
            end += self._free.pop(index).size_bytes
        if index > 0 and sum(self._free[index - 1]) == start:
            index -= 1
            start = self._free.pop(index).offset
        self._free.insert(index, Extent(start, end - start))
        return index
