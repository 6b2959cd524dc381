"""Overwrites the bytes of an LMDB file that no record uses, so that what was deleted cannot be read from the file.

LMDB never changes a page in place. It writes a copy, and frees the old page as it is. Old bytes are therefore in the
free pages, and in the unused part of pages in use. Each page's state is kept, so that the work follows what has changed
and not the file's size. Only unused bytes are changed, so a crash at any moment harms nothing.
"""

import contextlib
import itertools
import os
from pathlib import Path

import numpy as np

from evoke_client.errors import DamagedError
from evoke_dist.store.disk.pages import Pages, SpaceReader

_MARKER = "wiped"  # has the id of the last commit, if the file was wiped whole and then closed
_STEP_BYTES = 8 << 20  # writers wait for one step
_STEP_TREE_PAGES = 256

# A page's state.
_BLANK = 0  # if it is free, it is all zeros
_TIDY = 1  # it is in use, and the unused bytes in it and in the pages under it are zeros
_FREED = 2  # a reader may still need it
_DUE = 3  # it was freed before this pass began


class Wiper:
    """The caller must keep LMDB from writing during each call, except `sync`. A corrupt file raises DamagedError."""

    def __init__(self, path: Path, page_bytes: int, map_bytes: int) -> None:
        self._file = path.open("r+b", buffering=0)
        self._marker = path.with_name(_MARKER)
        self._page_bytes = page_bytes
        self._states = np.zeros(max(map_bytes, path.stat().st_size) // page_bytes + 1, np.uint8)
        self._commit_id: int | None = None
        self._knows_free_pages = False
        self.has_work = True
        with contextlib.suppress(OSError, DamagedError):
            self._resume()

    def record_commit(self) -> None:
        self.has_work = True
        reader = SpaceReader(self._file)
        self._states[reader.last_freed_pages()] = _FREED
        self._commit_id = reader.commit_id

    def record_failed_commit(self) -> None:
        """It may have written to any free page."""
        self.has_work = True
        self._knows_free_pages = False

    def begin_pass(self) -> None:
        """There must be no reader, since one could still be using a freed page."""
        reader = SpaceReader(self._file)
        if self._commit_id not in (None, reader.commit_id):
            raise DamagedError(f"{self._file.name} has lost its last commit")
        free = reader.free_pages()
        if self._knows_free_pages:
            free = free[self._states[free] == _FREED]
        self._states[free] = _DUE
        self._knows_free_pages = True
        self.has_work = False

    def step(self) -> bool:
        """Does a bounded part of the pass. Returns whether more is left."""
        reader = SpaceReader(self._file)
        gaps = list(itertools.islice(reader.gaps(lambda page: self._states[page] == _TIDY), _STEP_TREE_PAGES))
        for page, (offset, size_bytes) in gaps:
            if os.pread(self._file.fileno(), size_bytes, offset) != bytes(size_bytes):
                self._zero(offset, size_bytes)
            self._states[page] = _TIDY
        free = reader.free_pages()
        due = free[self._states[free] == _DUE]
        chosen = np.sort(due[: _STEP_BYTES // self._page_bytes])
        for run in _runs(chosen):
            self._zero(int(run[0]) * self._page_bytes, len(run) * self._page_bytes)
        self._states[chosen] = _BLANK
        return len(gaps) == _STEP_TREE_PAGES or len(chosen) < len(due)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def mark_wiped(self) -> None:
        """Saves the next start from wiping the whole file. The last pass must be complete, with no commit since."""
        self._marker.write_text(str(SpaceReader(self._file).commit_id))

    def close(self) -> None:
        self._file.close()

    def _resume(self) -> None:
        wiped_at = self._marker.read_bytes()
        self._marker.unlink()
        reader = SpaceReader(self._file)
        if wiped_at == str(reader.commit_id).encode():
            self._states[: os.fstat(self._file.fileno()).st_size // self._page_bytes] = _TIDY
            self._states[reader.free_pages()] = _BLANK
            self._knows_free_pages = True
            self.has_work = False

    def _zero(self, offset: int, size_bytes: int) -> None:
        while size_bytes:
            written_bytes = os.pwrite(self._file.fileno(), bytes(size_bytes), offset)
            offset += written_bytes
            size_bytes -= written_bytes


def _runs(pages: Pages) -> list[Pages]:
    """Splits sorted page numbers into runs of adjacent ones."""
    return np.split(pages, np.flatnonzero(np.diff(pages) != 1) + 1) if len(pages) else []
