"""Reads blocks from a file into reused buffers, so that a block is still in the CPU cache when it is verified."""

import contextlib
import mmap
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ALIGNMENT_BYTES = 4096


class Extent(NamedTuple):
    offset: int
    size_bytes: int


class BlockFile:
    """Thread-safe. It uses read calls instead of mmap, because mapped pages would count as this process's memory."""

    def __init__(self, path: str | Path, on_disk: bool) -> None:
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._direct = None
        self._buffers = deque[mmap.mmap](maxlen=4)
        if on_disk and hasattr(os, "O_DIRECT"):
            with contextlib.suppress(OSError):  # some file systems do not support O_DIRECT
                self._direct = open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0)  # noqa: SIM115
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    @contextlib.contextmanager
    def read(self, offset: int, size_bytes: int) -> Iterator[memoryview]:
        """Yields the bytes, which are valid until the `with` block ends. A failed read yields fewer bytes."""
        skipped = offset % _ALIGNMENT_BYTES
        padded = (skipped + size_bytes) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES + _ALIGNMENT_BYTES
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < padded:
            buffer = mmap.mmap(-1, 2 * padded, mmap.MAP_PRIVATE)
        # Uncached blocks bypass the page cache: filling it is slower than the disk, and the warm tier caches them.
        file = self._file if not self._direct or self._is_cached(offset + size_bytes // 2) else self._direct
        try:
            read_bytes = os.preadv(file.fileno(), [memoryview(buffer)[:padded]], offset - skipped)
        except OSError:
            read_bytes = 0
        yield memoryview(buffer)[skipped : min(skipped + size_bytes, read_bytes)]
        self._buffers.append(buffer)

    def close(self) -> None:
        for file in filter(None, (self._file, self._direct)):
            file.close()

    def _is_cached(self, offset: int) -> bool:
        try:
            return os.preadv(self._file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT) > 0
        except OSError as error:
            return not isinstance(error, BlockingIOError)
