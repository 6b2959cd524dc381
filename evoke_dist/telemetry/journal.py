"""The structured event log. Each actor buffers its own entries, and the router collects them.

Events and Ray's log files outlive what is deleted, so no message may have a caller's text or a source's name.
"""

import contextlib
import dataclasses
import json
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from evoke_client import errors
from evoke_dist.telemetry.machine import process_name

_MAX_ENTRIES = 10_000
_MAX_MESSAGE_CHARACTERS = 4000
# These describe the service or the machine. Any other error may quote a request.
_ERRORS_WITHOUT_TEXT = (
    errors.StoreError,
    errors.UnavailableError,
    errors.BusyError,
    errors.CancelledError,
    errors.AccessError,
    errors.ModelError,
    OSError,
    MemoryError,
    ImportError,
    RuntimeError,
)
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


def tenant() -> str:
    """The tenant whose request is running."""
    return _request.get()[1]


def log_event(kind: str, message: str) -> None:
    """Logs an event of the given kind."""
    _log.info(message, extra={"kind": kind})


def describe_error(error: BaseException) -> str:
    """The error's message, or only its type if the message may quote a request. The caller gets the whole message."""
    if isinstance(error, _ERRORS_WITHOUT_TEXT):
        return f"{error}" if isinstance(error, errors.EvokeError) else f"{type(error).__name__}: {error}"
    return type(error).__name__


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
        kind, message = getattr(record, "kind", level), _message(record)[-_MAX_MESSAGE_CHARACTERS:]
        self._entries.append(entry := Entry(record.created, level, kind, message, process_name(), *_request.get()))
        if record.levelno >= logging.WARNING:
            with contextlib.suppress(OSError):  # the disk may be full
                print(entry.as_line(), file=sys.stderr)

    def take(self) -> list[Entry]:
        """Removes and returns the buffered entries."""
        with self._lock:
            return [self._entries.popleft() for _ in range(len(self._entries))]


def _message(record: logging.LogRecord) -> str:
    message = str(record.msg)
    if isinstance(record.args, tuple) and record.args:
        message %= tuple(describe_error(each) if isinstance(each, BaseException) else each for each in record.args)
    if record.exc_info and (error := record.exc_info[1]):
        message += f"\n{''.join(traceback.format_tb(error.__traceback__))}{describe_error(error)}"
    return message
