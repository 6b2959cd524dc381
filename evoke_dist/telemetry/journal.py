"""What has happened, as structured entries. Each actor collects its own, and the router gathers them all."""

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

_KEPT_ENTRIES = 10_000
_LONGEST_MESSAGE = 4000
_about = ContextVar("about", default=("", "", ""))
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    time: float  # seconds since 1970
    level: str
    kind: str
    message: str
    process: str
    request_id: str
    tenant: str  # empty for what concerns the cluster
    session: str

    def as_line(self) -> str:
        return json.dumps(dataclasses.asdict(self))


@contextlib.contextmanager
def about(request_id: str, tenant: str, session: str) -> Iterator[None]:
    """Whatever this thread logs meanwhile belongs to that request."""
    token = _about.set((request_id, tenant, session))
    try:
        yield
    finally:
        _about.reset(token)


def tell(kind: str, message: str) -> None:
    _log.info(message, extra={"kind": kind})


class Journal(logging.Handler):
    """Takes over the package's logging in this process. Warnings also go to standard error, for Ray's log files."""

    def __init__(self) -> None:
        super().__init__()
        self._entries = deque[Entry](maxlen=_KEPT_ENTRIES)
        self._taking = threading.Lock()
        package = logging.getLogger("evoke_dist")
        package.handlers, package.propagate = [self], False
        package.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelname.lower()
        kind, message = getattr(record, "kind", level), self.format(record)[-_LONGEST_MESSAGE:]
        self._entries.append(entry := Entry(record.created, level, kind, message, process_name(), *_about.get()))
        if record.levelno >= logging.WARNING:
            with contextlib.suppress(OSError):  # the disk may be full
                print(entry.as_line(), file=sys.stderr)

    def take(self) -> list[Entry]:
        """Those since the last call."""
        with self._taking:
            return [self._entries.popleft() for _ in range(len(self._entries))]
