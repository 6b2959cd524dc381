"""The limits on requests, which docs/reference.md lists. A request over a limit is refused, never truncated."""

import array
import itertools

from evoke_client.errors import TooLargeError
from evoke_client.units import format_bytes

TEXT_BYTES = 16 << 20  # one document or message, in UTF-8
NAME_BYTES = 4096
SOURCE_FILE_BYTES = 1 << 20  # a source's paths, and all the names that it was typed as
SESSION_TOKENS = 1 << 24
STOP_STRINGS = 64
TOOLS = 2048
TOP_LOGPROBS = 20
CHOICES = 128  # `n`
PROMPTS = 2048  # in one batch, times `n`
GRAMMAR_BYTES = 1 << 20  # a JSON schema, a regex, or the schemas of the tools that a grammar covers
GRAMMAR_SECONDS = 1.0  # of CPU time, to compile them; it grows to three times as much with their size
GRAMMAR_MEMORY_BYTES = 192 << 20
FILES_BYTES = 256 << 20  # a job file, or the documents in one folder

BODY_BYTES = 64 << 20
BODIES_BYTES = 256 << 20  # all HTTP requests in progress together
JSON_DEPTH = 64
JSON_VALUES = 1_000_000
MESSAGES = 100_000
TOKENIZED_BYTES = 2 << 20  # by /tokenize, whose answer is thirty times as large

QUEUED_REQUESTS = 1024  # running or waiting, on one engine or one HTTP server
CONCURRENT_CALLS = 64  # of one batch of prompts, so that it does not fill an engine's queue

_PIECE_BYTES = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")  # as signed bytes


def check_bytes(what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise TooLargeError(f"{what} is larger than the limit of {format_bytes(limit_bytes)}")


def check_messages(count: int) -> None:
    if count > MESSAGES:
        raise TooLargeError(f"there are more messages than the limit of {MESSAGES:,}")


def check_json(what: str, text: bytes) -> None:
    """Checks JSON before it is parsed, because parsed JSON can take a hundred times its size in memory."""
    if len(text) <= JSON_VALUES and text.count(b"[") + text.count(b"{") <= JSON_DEPTH:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    in_string = False
    depth = values = 0
    for start in range(0, len(unescaped), _PIECE_BYTES):
        runs = unescaped[start : start + _PIECE_BYTES].translate(_DEPTH_STEPS, _NOT_STRUCTURE).split(b'"')
        steps = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0
        depths = list(itertools.accumulate(array.array("b", steps), initial=depth))
        if max(depths) > JSON_DEPTH:
            raise TooLargeError(f"{what} is nested deeper than the limit of {JSON_DEPTH}")
        values += len(steps) - steps.count(0xFF)
        if values > JSON_VALUES:
            raise TooLargeError(f"{what} has more values than the limit of {JSON_VALUES:,}")
        depth = depths[-1]
        if depth < 0:  # the parser stops here too
            return
