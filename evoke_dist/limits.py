"""The limits on what callers may bring. docs/reference.md lists them. Past one, nothing is cut short: it is refused."""

from evoke_dist.errors import TooLargeError
from evoke_dist.machine import format_bytes

TEXT_BYTES = 16 << 20  # one document or message, in UTF-8
NAME_BYTES = 4096
SESSION_TOKENS = 1 << 24
STOP_STRINGS = 64
FILES_BYTES = 256 << 20  # a job file, or the documents in one folder

BODY_BYTES = 64 << 20
BODIES_BYTES = 256 << 20  # of all the HTTP requests under way
JSON_DEPTH = 64
JSON_VALUES = 1_000_000
MESSAGES = 100_000
TOKENIZED_BYTES = 2 << 20  # by /tokenize, whose answer is thirty times as large

QUEUED_REQUESTS = 1024  # running or waiting, on one engine or one HTTP server


def check_bytes(what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise TooLargeError(f"{what} is larger than the limit of {format_bytes(limit_bytes)}")


def check_json(what: str, text: bytes) -> None:
    """Before it is parsed, since a few bytes of JSON can take a hundred times their size in memory."""
    import numpy as np  # commands that start quickly import this module too

    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, bytes(set(range(256)) - set(b'"[]{},'))), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    first = marks[: 3 * JSON_VALUES]
    opening, closing = np.isin(first, list(b"[{")), np.isin(first, list(b"]}"))
    if np.cumsum(opening.astype(np.int32) - closing).max(initial=0) > JSON_DEPTH:
        raise TooLargeError(f"{what} is nested deeper than the limit of {JSON_DEPTH}")
    if len(marks) - closing.sum() > JSON_VALUES:
        raise TooLargeError(f"{what} has more values than the limit of {JSON_VALUES:,}")
