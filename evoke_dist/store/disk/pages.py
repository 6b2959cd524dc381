"""Reads a file of LMDB 0.9 without LMDB, which trusts its file: damage crashes it, or shows only at a later write."""

import itertools
import os
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

NODE = struct.Struct("=IHH")  # the value's size, flags and the key's size; then the key, and the value or its page
NUMBER = struct.Struct("=Q")
ON_OWN_PAGES = 1  # a node's flag
PAGE_HEADER_BYTES = 16
CATALOGUE = "catalogue"  # which commit is the last, and where its tables are
BOOKKEEPING = "bookkeeping"  # what only a writer needs: above all, which pages are free

_PAGE = struct.Struct("=Q2xHHH")  # its number, its kind, and the ends of the gap between its index and its nodes
_RUN = struct.Struct("=Q2xHI")  # of a value's own pages: the first's number, the kind, and how many they are
_TREE = struct.Struct("=IHH5Q")
_META = struct.Struct("=10xH4xII16x48s48sQQ")
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_STAMP = (8, 0xBEEFC0DE, 1)
_NAMES_A_TABLE, _INTEGER_KEYS = 2, 8
_META_PAGES, _DEEPEST = 2, 32
_PAGE_SIZES = (4096, 8192, 16384, 32768)


class _Tree(NamedTuple):
    page_bytes: int  # only in the tree of free pages
    flags: int
    depth: int
    branches: int
    leaves: int
    own_pages: int
    records: int
    root: int


class _Place(NamedTuple):
    offset: int
    size_bytes: int


class Snapshot:
    """The file as of its last commit. It must be made while nothing writes, and read while a transaction holds it.

    Unless it is `thorough`, a check reads none of the pages that large values have to themselves.
    """

    def __init__(self, path: Path, tables: tuple[str, ...], thorough: bool) -> None:
        self._damaged = set[str]()
        self._names, self._thorough = tables, thorough
        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            self._read_metas()
        except OSError:
            self.close()
            raise

    def check(self) -> set[str]:
        """The names of the tables, and of the two other parts, that are not as LMDB left them."""
        for _ in self._walk():
            pass
        return self._damaged

    def records(self) -> Iterator[tuple[str, bytes, bytes]]:
        """The table, key and value of all that can be reached. These may still be damaged."""
        for table, key, place in self._walk():
            yield table, key, self._read(*place)

    def close(self) -> None:
        os.close(self._descriptor)

    def _read_metas(self) -> None:
        """Commits write the first two pages by turns."""
        self._file_bytes = os.fstat(self._descriptor).st_size
        first = _META.unpack(self._read(0, _META.size))
        self._page_bytes = _tree(first[3]).page_bytes
        second = _META.unpack(self._read(self._page_bytes, _META.size))
        older, newer = sorted((first, second), key=lambda meta: meta[-1])
        self._free, self._catalogue = _tree(newer[3]), _tree(newer[4])
        self._last_page, self._commits = newer[5:]
        self._expect(CATALOGUE, older[-1] == max(self._commits - 1, 0) and self._page_bytes in _PAGE_SIZES)
        self._expect(BOOKKEEPING, _tree(second[3]).page_bytes == self._page_bytes)
        self._expect(BOOKKEEPING, first[:3] == second[:3] == _STAMP and self._free.flags == _INTEGER_KEYS)

    def _walk(self) -> Iterator[tuple[str, bytes, _Place]]:
        """Free pages are claimed first, so that a damaged link cannot lead to what an earlier commit left in one."""
        if CATALOGUE in self._damaged:
            return
        self._claimed = bytearray(-(-self._file_bytes // self._page_bytes))
        self._claim(0, _META_PAGES)
        pages = _META_PAGES + sum(itertools.starmap(self._claim_free, self._records(BOOKKEEPING, self._free)))
        listed = self._records(CATALOGUE, self._catalogue)
        trees = {key: _tree(self._read(*place)) for key, place in listed if place.size_bytes == _TREE.size}
        self._expect(BOOKKEEPING, self._catalogue.page_bytes == self._catalogue.flags == 0)
        for position, name in enumerate(self._names):
            if tree := trees.get(name.encode()):
                self._expect(BOOKKEEPING, tree.page_bytes == tree.flags == 0)
                yield from ((name, key, place) for key, place in self._records(name, tree))
            else:
                self._expect(CATALOGUE, self._commits <= position)  # a commit makes each
        pages += sum(t.branches + t.leaves + t.own_pages for t in (self._free, self._catalogue, *trees.values()))
        self._expect(BOOKKEEPING, pages == self._last_page + 1)

    def _records(self, part: str, tree: _Tree) -> Iterator[tuple[bytes, _Place]]:
        seen, last_key = Counter[str](), b""

        def follows(key: bytes, strictly: bool) -> None:
            nonlocal last_key
            key = key[::-1] if part == BOOKKEEPING else key  # those are little-endian numbers
            self._expect(part, key > last_key or (key == last_key and not strictly))
            last_key = key

        def below(number: int, depth: int) -> Iterator[tuple[bytes, _Place]]:
            seen["leaves" if depth == 1 else "branches"] += 1
            for index, (key, size_bytes, flags, offset) in enumerate(self._nodes(part, number, depth == 1)):
                if depth > 1:
                    if index:  # the first's key means nothing
                        follows(key, strictly=True)
                    yield from below(size_bytes | flags << 32, depth - 1)
                    continue
                follows(key, strictly=index > 0)
                seen["records"] += 1
                is_table = part == CATALOGUE and size_bytes == _TREE.size
                self._expect(part, flags == _NAMES_A_TABLE if is_table else flags in (0, ON_OWN_PAGES))
                place = _Place(offset, size_bytes)
                if found := self._own_pages(part, place) if flags & ON_OWN_PAGES else place:
                    yield key, found

        if 0 < tree.depth <= _DEEPEST:
            yield from below(tree.root, tree.depth)
        self._expect(part, bool(seen) or (tree.depth, tree.root) == (0, (1 << 64) - 1))
        self._expect(part, seen == Counter(branches=tree.branches, leaves=tree.leaves, records=tree.records))

    def _nodes(self, part: str, number: int, is_leaf: bool) -> list[tuple[bytes, int, int, int]]:
        """Each node's key, its first two fields, and the offset in the file of what follows the key."""
        start, size = number * self._page_bytes, self._page_bytes
        if not self._expect(part, start + size <= self._file_bytes and self._claim(number, 1)):
            return []
        page = self._read(start, size)
        own_number, kind, lower, upper = _PAGE.unpack_from(page)
        self._expect(part, (own_number, kind) == (number, _LEAF if is_leaf else _BRANCH))
        if not self._expect(part, PAGE_HEADER_BYTES < lower <= size and not lower % 2):
            return []
        nodes, spans = [], [(0, upper), (size, size)]
        for at in memoryview(page)[PAGE_HEADER_BYTES:lower].cast("H"):
            if self._expect(part, max(lower, upper) <= at <= size - NODE.size):  # the gap holds what was deleted
                size_bytes, flags, key_bytes = NODE.unpack_from(page, at)
                after = at + NODE.size + key_bytes
                end = after + is_leaf * (NUMBER.size if flags & ON_OWN_PAGES else size_bytes)
                if self._expect(part, end <= size):
                    nodes.append((page[at + NODE.size : after], size_bytes, flags, start + after))
                    spans.append((at, end + end % 2))
        # LMDB packs the nodes, with no room between them.
        self._expect(part, all(end == at for (_, end), (at, _) in itertools.pairwise(sorted(spans))))
        return nodes

    def _own_pages(self, part: str, link: _Place) -> _Place | None:
        (number,) = NUMBER.unpack(self._read(link.offset, NUMBER.size))
        place = _Place(number * self._page_bytes + PAGE_HEADER_BYTES, link.size_bytes)
        needed = -(-(PAGE_HEADER_BYTES + place.size_bytes) // self._page_bytes)
        if not self._expect(part, sum(place) <= self._file_bytes):
            return None
        if self._thorough or part == BOOKKEEPING:
            own_number, kind, count = _RUN.unpack(self._read(place.offset - PAGE_HEADER_BYTES, _RUN.size))
            if not self._expect(part, (own_number, kind) == (number, _OVERFLOW) and count >= needed):
                return place  # either the link or the header is wrong, and the value's checksum can tell which
            self._expect(part, self._claim(number + needed, count - needed))  # a value that shrinks keeps its pages
        return place if self._expect(part, self._claim(number, needed)) else None

    def _claim_free(self, commit: bytes, place: _Place) -> int:
        """The value is a count, and then so many pages from the highest down. Returns the count."""
        self._expect(BOOKKEEPING, len(commit) == NUMBER.size and 0 < int.from_bytes(commit, "little") <= self._commits)
        value = np.frombuffer(self._read(*place), np.uint64, place.size_bytes // NUMBER.size)
        if not self._expect(BOOKKEEPING, len(value) > 0 and int(value[0]) < len(value)):
            return 0
        free = value[1 : 1 + int(value[0])]
        bounded = np.concatenate([np.array([self._last_page], np.uint64) + 1, free, np.ones(1, np.uint64)])
        if self._expect(BOOKKEEPING, bool((bounded[:-1] > bounded[1:]).all())):
            claimed, written = np.frombuffer(self._claimed, np.uint8), free[free < len(self._claimed)]
            self._expect(BOOKKEEPING, not claimed[written].any())
            claimed[written] = 1
        return len(free)

    def _claim(self, first: int, count: int) -> bool:
        """Whether these pages are in the file, and nothing else has them."""
        if first + count > len(self._claimed) or self._claimed.find(1, first, first + count) >= 0:
            return False
        self._claimed[first : first + count] = b"\1" * count
        return True

    def _read(self, offset: int, size_bytes: int) -> bytes:
        return os.pread(self._descriptor, size_bytes, offset).ljust(size_bytes, b"\0")

    def _expect(self, part: str, holds: bool) -> bool:
        if not holds:
            self._damaged.add(part)
        return holds


def _tree(record: bytes) -> _Tree:
    return _Tree(*_TREE.unpack(record))
