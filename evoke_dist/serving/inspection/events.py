"""The whole cluster's journal: the latest entries in memory for followers, and more of them in a file."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from evoke_dist.telemetry.journal import Entry

_KEPT_ENTRIES = 10_000
_FILE_BYTES = 16 << 20  # then it becomes the one older file
_WAKE_SECONDS = 0.5


class Events:
    def __init__(self) -> None:
        self.path: Path | None = None  # once the data folder is known to be this service's
        self._entries = deque[Entry](maxlen=_KEPT_ENTRIES)
        self._count = self._written = 0
        self._changed = threading.Condition()

    def add(self, entries: list[Entry]) -> None:
        """From one thread at a time."""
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
            if file.write(lines) < len(lines):  # the disk is full, and half a line would spoil the next
                file.truncate(start_bytes)
            elif file.tell() > _FILE_BYTES:
                path.replace(path.with_suffix(".1.jsonl"))
