"""The cluster-wide event log. It keeps recent entries in memory for `--follow`, and appends all to a rotated file."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from evoke_dist.telemetry.journal import Entry

_MAX_ENTRIES = 10_000
_FILE_BYTES = 16 << 20  # at this size the file is rotated; one old file is kept
_WAKE_SECONDS = 0.5


class Events:
    def __init__(self) -> None:
        self.path: Path | None = None  # set once this service is known to own the data folder
        self._entries = deque[Entry](maxlen=_MAX_ENTRIES)
        self._count = self._written = 0
        self._changed = threading.Condition()

    def add(self, entries: list[Entry]) -> None:
        """Appends entries. Only one thread may call it at a time."""
        with self._changed:
            self._entries.extend(sorted(entries, key=lambda entry: entry.time))
            self._count += len(entries)
            self._changed.notify_all()
            unwritten = self._since(self._written)
        if self.path and unwritten:
            self._written = self._count
            with contextlib.suppress(OSError):  # a full disk must not stop the router
                self._write(self.path, unwritten)

    def read(self, shown: Callable[[Entry], bool], last: int, follows: Callable[[], bool]) -> Iterator[Entry]:
        """Yields the `last` entries that pass the `shown` filter, then new ones for as long as `follows()` is true."""
        with self._changed:
            earlier, seen = list(filter(shown, self._entries)), self._count
        yield from earlier[max(len(earlier) - last, 0) :]
        while follows():
            with self._changed:
                if self._count == seen:
                    self._changed.wait(_WAKE_SECONDS)
                new, seen = self._since(seen), self._count
            yield from filter(shown, new)

    def _since(self, count: int) -> list[Entry]:
        return list(itertools.islice(reversed(self._entries), self._count - count))[::-1]

    def _write(self, path: Path, entries: list[Entry]) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab", buffering=0) as file:
            start_bytes, lines = file.tell(), "".join(f"{entry.as_line()}\n" for entry in entries).encode()
            if file.write(lines) < len(lines):  # the disk is full; a partial line would corrupt the next one
                file.truncate(start_bytes)
            elif file.tell() > _FILE_BYTES:
                path.replace(path.with_suffix(".1.jsonl"))
