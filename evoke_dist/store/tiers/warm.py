"""The warm tier: an LRU cache of blocks in one RAM arena. It is not thread-safe."""

import bisect
import contextlib
import mmap
import os
import uuid
from collections import OrderedDict
from collections.abc import Container, Iterator

from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport.block_file import Extent

_MOST_PREFAULT_BYTES = 64 << 20
_POPULATE_WRITE = 23  # Linux's MADV_POPULATE_WRITE


class WarmTier:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._descriptor = -1
        self.arena_path = self.arena_name = ""
        if hasattr(os, "memfd_create"):  # other processes can open it, and it is freed when the last one exits
            self._descriptor = os.memfd_create(f"evoke-warm-{uuid.uuid4().hex}")
            os.ftruncate(self._descriptor, limit_bytes)
            self.arena_path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
            self.arena_name = os.readlink(f"/proc/self/fd/{self._descriptor}")
        self._map = mmap.mmap(self._descriptor, limit_bytes)
        self.arena = memoryview(self._map)
        self._high_water_bytes = self._prefaulted_bytes = 0
        self._blocks: OrderedDict[BlockKey, Extent] = OrderedDict()
        self._free = [Extent(0, limit_bytes)]  # sorted by offset; adjacent extents are always merged

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._blocks

    def __iter__(self) -> Iterator[BlockKey]:
        return iter(self._blocks)

    def find(self, key: BlockKey) -> Extent | None:
        """Returns the block's extent, and marks the block as recently used. `peek` does not mark it."""
        if key in self._blocks:
            self._blocks.move_to_end(key)
        return self._blocks.get(key)

    def peek(self, key: BlockKey) -> Extent | None:
        return self._blocks.get(key)

    def view(self, key: BlockKey) -> memoryview:
        """Returns the block's bytes without a copy. They are valid until the tier next changes."""
        offset, size_bytes = self._blocks[key]
        return self.arena[offset : offset + size_bytes]

    def put(self, key: BlockKey, block: Buffer, dirty: Container[BlockKey] = ()) -> bool:
        """Returns False if the block does not fit without evicting a `dirty` one, which is not on disk yet."""
        if extent := self.allocate(key, len(block), dirty):
            self.arena[extent.offset : extent.offset + len(block)] = block
        return extent is not None

    def allocate(self, key: BlockKey, size_bytes: int, dirty: Container[BlockKey]) -> Extent | None:
        self.remove(key)
        if not 0 < size_bytes <= self.limit_bytes:
            return None
        hole = next((index for index, free in enumerate(self._free) if free.size_bytes >= size_bytes), None)
        while hole is None:
            oldest = next(iter(self._blocks))
            if oldest in dirty:
                return None
            merged = self._release(oldest)
            hole = merged if self._free[merged].size_bytes >= size_bytes else None
        offset, room = self._free[hole]
        self._free[hole : hole + 1] = [Extent(offset + size_bytes, room - size_bytes)] if room > size_bytes else []
        self._blocks[key] = Extent(offset, size_bytes)
        self.used_bytes += size_bytes
        self._high_water_bytes = max(self._high_water_bytes, offset + size_bytes)
        return self._blocks[key]

    def rename(self, old: BlockKey, new: BlockKey) -> None:
        self.remove(new)
        self._blocks[new] = self._blocks.pop(old)

    def prefault(self) -> None:
        """Faults in the arena's next pages, since page faults dominate a first write. Any thread may call this."""
        ahead_bytes = min(self._high_water_bytes, _MOST_PREFAULT_BYTES)
        end = min(self._high_water_bytes + ahead_bytes, self.limit_bytes)
        with contextlib.suppress(OSError):  # needs Linux 5.14 or later
            while self._descriptor >= 0 and self._prefaulted_bytes < end:
                self._map.madvise(_POPULATE_WRITE, self._prefaulted_bytes, 1 << 20)
                self._prefaulted_bytes += 1 << 20

    def remove(self, key: BlockKey) -> None:
        if key in self._blocks:
            self._release(key)

    def erase(self, key: BlockKey) -> None:
        """Also overwrites the block, because other processes can read the arena."""
        if key in self._blocks:
            view = self.view(key)
            view[:] = bytes(len(view))
            self._release(key)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _release(self, key: BlockKey) -> int:
        """Frees the block, merging adjacent free extents. Returns the index of the merged extent in `_free`."""
        start, size_bytes = self._blocks.pop(key)
        self.used_bytes -= size_bytes
        end, index = start + size_bytes, bisect.bisect(self._free, (start,))
        if index < len(self._free) and self._free[index].offset == end:
            end += self._free.pop(index).size_bytes
        if index > 0 and sum(self._free[index - 1]) == start:
            index -= 1
            start = self._free.pop(index).offset
        self._free.insert(index, Extent(start, end - start))
        return index
