"""The structured event log. Each actor buffers its own entries, and the router collects them."""

import contextlib
import dataclasses
import json
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from evoke_dist.telemetry.machine import process_name

_MAX_ENTRIES = 10_000
_MAX_MESSAGE_CHARACTERS = 4000
_request = ContextVar("about", default=("", "", ""))
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    time: float  # Unix time, in seconds
    level: str
    kind: str
    message: str
    process: str
    request_id: str
    tenant: str  # empty for cluster-wide events
    session: str

    def as_line(self) -> str:
        return json.dumps(dataclasses.asdict(self))


@contextlib.contextmanager
def request_context(request_id: str, tenant: str, session: str) -> Iterator[None]:
    """Tags everything that is logged inside the `with` block with this request, tenant and session."""
    token = _request.set((request_id, tenant, session))
    try:
        yield
    finally:
        _request.reset(token)


def log_event(kind: str, message: str) -> None:
    """Logs an event of the given kind."""
    _log.info(message, extra={"kind": kind})


class Journal(logging.Handler):
    """Buffers the package's log records in this process. Warnings also go to standard error, for Ray's log files."""

    def __init__(self) -> None:
        super().__init__()
        self._entries = deque[Entry](maxlen=_MAX_ENTRIES)
        self._lock = threading.Lock()
        package = logging.getLogger("evoke_dist")
        package.handlers, package.propagate = [self], False
        package.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelname.lower()
        kind, message = getattr(record, "kind", level), self.format(record)[-_MAX_MESSAGE_CHARACTERS:]
        self._entries.append(entry := Entry(record.created, level, kind, message, process_name(), *_request.get()))
        if record.levelno >= logging.WARNING:
            with contextlib.suppress(OSError):  # the disk may be full
                print(entry.as_line(), file=sys.stderr)

    def take(self) -> list[Entry]:
        """Removes and returns the buffered entries."""
        with self._lock:
            return [self._entries.popleft() for _ in range(len(self._entries))]
