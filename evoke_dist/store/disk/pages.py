"""Checks the B-trees of an LMDB 0.9 file, and reads the records that survive in a corrupt one, without using LMDB.

LMDB trusts its file. Corruption can crash it, stay hidden until a later write, or make it silently open an older
commit. `lmdb.verify` misses that last case, cannot read records, and is too slow to run on the cold tier at start-up.
"""

import itertools
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoke_client.errors import DamagedError
from evoke_dist.transport.block_file import Extent

NODE = struct.Struct("=IHH")  # value size, flags, key size; followed by the key, then the value or its page number
UINT64 = struct.Struct("=Q")
BIG_DATA = 1  # node flag: the value is on overflow pages
PAGE_HEADER_BYTES = 16
MAIN_DB = "main database"  # the part of the file that says which commit is the latest, and where its tables are
WRITER_STATE = "writer state"  # the parts that only a writer needs: mainly the free list

_PAGE = struct.Struct("=Q2xHHH")  # page number, page type, and the bounds of the free space in the page
_OVERFLOW_PAGE = struct.Struct("=Q2xHI")  # page number, page type, and the number of pages in the value
_TREE = struct.Struct("=IHH5Q")  # the fields of _Tree
_META = struct.Struct("=10xH4xII16x48s48sQQ")  # page type, magic, version, free list, main DB, last page, commit id
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_META_SIGNATURE = (8, 0xBEEFC0DE, 1)
_SUB_DATABASE, _INTEGER_KEYS = 2, 8
_META_PAGES, _MAX_DEPTH = 2, 32
_PAGE_SIZES = (4096, 8192, 16384, 32768)

Pages = NDArray[np.int64]  # page numbers


class _Tree(NamedTuple):
    page_bytes: int  # set only in the free list's tree
    flags: int
    depth: int
    branches: int
    leaves: int
    overflow_pages: int
    records: int
    root: int


class PageReader:
    """Reads a file as of its latest commit. If LMDB has it open, create this between writes, in a read transaction.

    Without `thorough`, a check skips the overflow pages, which hold the large values.
    """

    def __init__(self, file: BinaryIO, tables: tuple[str, ...], thorough: bool) -> None:
        self._damaged = set[str]()
        self._names, self._thorough = tables, thorough
        self._file = file
        self._read_metas()

    def check(self) -> set[str]:
        """Returns the corrupt parts of the file: table names, MAIN_DB or WRITER_STATE."""
        for _ in self._walk():
            pass
        return self._damaged

    def records(self) -> Iterator[tuple[str, bytes, bytes]]:
        """Yields the table, key and value of every reachable record. The caller must still verify their checksums."""
        for table, key, extent in self._walk():
            yield table, key, self._read(*extent)

    def _read_metas(self) -> None:
        """Reads the two meta pages. Commits write them alternately, so their commit ids must be consecutive."""
        self._file_bytes = os.fstat(self._file.fileno()).st_size
        first = _META.unpack(self._read(0, _META.size))
        self._page_bytes = _tree(first[3]).page_bytes
        second = _META.unpack(self._read(self._page_bytes, _META.size))
        older, newer = sorted((first, second), key=lambda meta: meta[-1])
        self._free, self._main_db = _tree(newer[3]), _tree(newer[4])
        self._last_page, self.commit_id = newer[5:]
        self._expect(MAIN_DB, older[-1] == max(self.commit_id - 1, 0) and self._page_bytes in _PAGE_SIZES)
        self._expect(WRITER_STATE, _tree(second[3]).page_bytes == self._page_bytes)
        self._expect(WRITER_STATE, first[:3] == second[:3] == _META_SIGNATURE and self._free.flags == _INTEGER_KEYS)

    def _walk(self) -> Iterator[tuple[str, bytes, Extent]]:
        """Walks every table. Free pages are claimed first, so that a corrupt pointer cannot lead to stale data."""
        if MAIN_DB in self._damaged:
            return
        self._claimed = bytearray(-(-self._file_bytes // self._page_bytes))
        self._claim(0, _META_PAGES)
        pages = _META_PAGES + sum(itertools.starmap(self._claim_free, self._records(WRITER_STATE, self._free)))
        listed = self._records(MAIN_DB, self._main_db)
        trees = {key: _tree(self._read(*extent)) for key, extent in listed if extent.size_bytes == _TREE.size}
        self._expect(WRITER_STATE, self._main_db.page_bytes == self._main_db.flags == 0)
        for position, name in enumerate(self._names):
            if tree := trees.get(name.encode()):
                self._expect(WRITER_STATE, tree.page_bytes == tree.flags == 0)
                yield from ((name, key, extent) for key, extent in self._records(name, tree))
            else:
                self._expect(MAIN_DB, self.commit_id <= position)  # a new file gets one table with each commit
        pages += sum(t.branches + t.leaves + t.overflow_pages for t in (self._free, self._main_db, *trees.values()))
        self._expect(WRITER_STATE, pages == self._last_page + 1)

    def _records(self, part: str, tree: _Tree) -> Iterator[tuple[bytes, Extent]]:
        seen, last_key = Counter[str](), b""

        def check_order(key: bytes, strictly: bool) -> None:
            nonlocal last_key
            key = key[::-1] if part == WRITER_STATE else key  # the free list's keys are little-endian integers
            self._expect(part, key > last_key or (key == last_key and not strictly))
            last_key = key

        def descend(number: int, depth: int) -> Iterator[tuple[bytes, Extent]]:
            seen["leaves" if depth == 1 else "branches"] += 1
            for index, (key, size_bytes, flags, offset) in enumerate(self._nodes(part, number, depth == 1)):
                if depth > 1:
                    if index:  # a branch page's first key is unused
                        check_order(key, strictly=True)
                    yield from descend(size_bytes | flags << 32, depth - 1)  # these fields hold the child's page number
                    continue
                check_order(key, strictly=index > 0)
                seen["records"] += 1
                is_table = part == MAIN_DB and size_bytes == _TREE.size
                self._expect(part, flags == _SUB_DATABASE if is_table else flags in (0, BIG_DATA))
                extent = Extent(offset, size_bytes)
                if found := self._follow_overflow(part, extent) if flags & BIG_DATA else extent:
                    yield key, found

        if 0 < tree.depth <= _MAX_DEPTH:
            yield from descend(tree.root, tree.depth)
        self._expect(part, bool(seen) or (tree.depth, tree.root) == (0, (1 << 64) - 1))
        self._expect(part, seen == Counter(branches=tree.branches, leaves=tree.leaves, records=tree.records))

    def _nodes(self, part: str, number: int, is_leaf: bool) -> list[tuple[bytes, int, int, int]]:
        """Returns each node's key, size field, flags, and the file offset of the bytes after its key."""
        start, size = number * self._page_bytes, self._page_bytes
        if not self._expect(part, start + size <= self._file_bytes and self._claim(number, 1)):
            return []
        page = self._read(start, size)
        stored_number, kind, lower, upper = _PAGE.unpack_from(page)
        self._expect(part, (stored_number, kind) == (number, _LEAF if is_leaf else _BRANCH))
        if not self._expect(part, PAGE_HEADER_BYTES < lower <= size and not lower % 2):
            return []
        nodes, spans = [], [(0, upper), (size, size)]
        for at in memoryview(page)[PAGE_HEADER_BYTES:lower].cast("H"):
            if self._expect(part, max(lower, upper) <= at <= size - NODE.size):  # free space has deleted nodes
                size_bytes, flags, key_bytes = NODE.unpack_from(page, at)
                after = at + NODE.size + key_bytes
                end = after + is_leaf * (UINT64.size if flags & BIG_DATA else size_bytes)
                if self._expect(part, end <= size):
                    nodes.append((page[at + NODE.size : after], size_bytes, flags, start + after))
                    spans.append((at, end + end % 2))
        # LMDB leaves no gaps between nodes.
        self._expect(part, all(end == at for (_, end), (at, _) in itertools.pairwise(sorted(spans))))
        return nodes

    def _follow_overflow(self, part: str, pointer: Extent) -> Extent | None:
        (number,) = UINT64.unpack(self._read(pointer.offset, UINT64.size))
        extent = Extent(number * self._page_bytes + PAGE_HEADER_BYTES, pointer.size_bytes)
        needed = -(-(PAGE_HEADER_BYTES + extent.size_bytes) // self._page_bytes)
        if not self._expect(part, sum(extent) <= self._file_bytes):
            return None
        if self._thorough or part == WRITER_STATE:
            header = self._read(number * self._page_bytes, _OVERFLOW_PAGE.size)
            stored_number, kind, count = _OVERFLOW_PAGE.unpack(header)
            if not self._expect(part, (stored_number, kind) == (number, _OVERFLOW) and count >= needed):
                return extent  # the pointer or the page header is wrong; the value's checksum will tell which
            self._expect(part, self._claim(number + needed, count - needed))  # a shrunk value keeps its pages
        return extent if self._expect(part, self._claim(number, needed)) else None

    def _claim_free(self, key: bytes, extent: Extent) -> int:
        """Claims the pages of one free-list record (a count, then page numbers, descending). Returns the count."""
        self._expect(WRITER_STATE, len(key) == UINT64.size and 0 < int.from_bytes(key, "little") <= self.commit_id)
        value = np.frombuffer(self._read(*extent), np.uint64, extent.size_bytes // UINT64.size)
        if not self._expect(WRITER_STATE, len(value) > 0 and int(value[0]) < len(value)):
            return 0
        free = value[1 : 1 + int(value[0])]
        bounded = np.concatenate([np.array([self._last_page], np.uint64) + 1, free, np.ones(1, np.uint64)])
        if self._expect(WRITER_STATE, bool((bounded[:-1] > bounded[1:]).all())):
            claimed, written = np.frombuffer(self._claimed, np.uint8), free[free < len(self._claimed)]
            self._expect(WRITER_STATE, not claimed[written].any())
            claimed[written] = 1
        return len(free)

    def _claim(self, first: int, count: int) -> bool:
        """Marks these pages as used. Returns False if any is outside the file, or was already claimed."""
        if first + count > len(self._claimed) or self._claimed.find(1, first, first + count) >= 0:
            return False
        self._claimed[first : first + count] = b"\1" * count
        return True

    def _read(self, offset: int, size_bytes: int) -> bytes:
        return os.pread(self._file.fileno(), size_bytes, offset).ljust(size_bytes, b"\0")

    def _expect(self, part: str, condition: bool) -> bool:
        """Records `part` as corrupt unless the condition holds. Returns the condition."""
        if not condition:
            self._damaged.add(part)
        return condition


class SpaceReader(PageReader):
    """Finds the bytes that the latest commit does not use. It raises DamagedError at any corruption that it meets.

    It reads only the pages that it is asked about, so it does not look for pages that are used twice.
    """

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, (), thorough=True)
        self._tables = [
            _tree(self._read(*extent))
            for _, extent in self._records(MAIN_DB, self._main_db)
            if extent.size_bytes == _TREE.size
        ]

    def free_pages(self) -> Pages:
        """Includes the pages after the last one in use, which a commit that never ended may have written."""
        listed = [self._page_numbers(extent) for _, extent in self._records(WRITER_STATE, self._free)]
        file_pages = -(-self._file_bytes // self._page_bytes)
        pages = np.concatenate([*listed, np.arange(self._last_page + 1, file_pages)])
        return pages[pages < file_pages]

    def last_freed_pages(self) -> Pages:
        """The pages that the latest commit freed: the free list's last record, whose key is the commit's id."""
        number = self._free.root
        for depth in range(self._free.depth, 0, -1):
            key, size_bytes, flags, offset = self._nodes(WRITER_STATE, number, depth == 1)[-1]
            if depth > 1:
                number = size_bytes | flags << 32
            elif key == UINT64.pack(self.commit_id):
                extent = Extent(offset, size_bytes)
                if found := self._follow_overflow(WRITER_STATE, extent) if flags & BIG_DATA else extent:
                    return self._page_numbers(found)
        return np.empty(0, np.int64)

    def gaps(self, is_skipped: Callable[[int], bool]) -> Iterator[tuple[int, Extent]]:
        """Yields each page in use with its unused bytes, children first. A skipped page hides its children.

        Values of several pages are left out, because LMDB itself clears the end of their last page.
        """

        def descend(number: int, depth: int) -> Iterator[tuple[int, Extent]]:
            self._expect(MAIN_DB, number <= self._last_page and depth <= _MAX_DEPTH)
            if is_skipped(number):
                return
            for _, size_bytes, flags, offset in self._nodes(MAIN_DB, number, depth == 1):
                if depth > 1:
                    yield from descend(size_bytes | flags << 32, depth - 1)
                elif flags & BIG_DATA and (spare_bytes := self._page_bytes - PAGE_HEADER_BYTES - size_bytes) > 0:
                    value = self._follow_overflow(MAIN_DB, Extent(offset, size_bytes))
                    if value and not is_skipped(value.offset // self._page_bytes):
                        yield value.offset // self._page_bytes, Extent(value.offset + size_bytes, spare_bytes)
            start = number * self._page_bytes
            _, _, lower, upper = _PAGE.unpack(self._read(start, _PAGE.size))
            yield number, Extent(start + lower, upper - lower)

        for tree in (self._free, self._main_db, *self._tables):
            if tree.depth:
                yield from descend(tree.root, tree.depth)

    def _page_numbers(self, extent: Extent) -> Pages:
        value = np.frombuffer(self._read(*extent), np.int64, extent.size_bytes // UINT64.size)
        self._expect(WRITER_STATE, len(value) > 0 and 0 <= value[0] < len(value))
        pages = value[1 : 1 + value[0]]
        self._expect(WRITER_STATE, bool(((pages >= _META_PAGES) & (pages <= self._last_page)).all()))
        return pages

    def _claim(self, first: int, count: int) -> bool:
        return True

    def _expect(self, part: str, condition: bool) -> bool:
        if not condition:
            raise DamagedError(f"{self._file.name} is corrupt")
        return True


def _tree(record: bytes) -> _Tree:
    return _Tree(*_TREE.unpack(record))
