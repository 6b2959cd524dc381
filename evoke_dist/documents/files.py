"""Reads users' files as text, within the limits on their size. Also hashes weight files."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from pathlib import Path

import xxhash

from evoke_dist.api import limits
from evoke_dist.documents import bounded
from evoke_dist.documents.bounded import PACKED, PDF_SIGNATURE
from evoke_dist.documents.encodings import WIDE_MARKS, check_encoding, decode_text, is_utf8
from evoke_dist.errors import InputError

OnNote = Callable[[str], None]

_HEAD_BYTES = 1 << 16
_log = logging.getLogger(__name__)


def start_decoding(
    data: bytes, name: str, encoding: str | None = None, caller: Hashable = None
) -> Future[tuple[str, str | None]]:
    """Gives a file's text, and any remark on how it was read. Errors refer to the file as `name`.

    Anything but UTF-8 text is read in the sandbox, until the future is cancelled.
    """
    _check_size(data, name, limits.TEXT_BYTES, limits.FILES_BYTES)
    check_encoding(encoding)
    if data.startswith(PACKED) or not is_utf8(data):
        return bounded.decode(data, name, encoding, caller)
    decoded = Future[tuple[str, str | None]]()
    decoded.set_result(decode_text(data, name, encoding))
    return decoded


def decode_document(data: bytes, name: str, encoding: str | None = None) -> str:
    return _result(start_decoding(data, name, encoding))[0]


def read_document(path: Path, encoding: str | None) -> tuple[str, str | None]:
    """Returns the file's text, and any remark on how it was read."""
    data = _read_bytes(path, limits.TEXT_BYTES, limits.FILES_BYTES)
    return _result(start_decoding(data, path_name(path), encoding))


def _result(decoding: Future[tuple[str, str | None]]) -> tuple[str, str | None]:
    try:
        return decoding.result()
    finally:
        decoding.cancel()  # after Ctrl-C


def read_text(
    path: Path,
    may_be_empty: bool = False,
    limit_bytes: int = limits.TEXT_BYTES,
    encoding: str | None = None,
    on_note: OnNote = _log.warning,
) -> str:
    """Returns the file's text with Unix line endings. The path `-` means standard input."""
    text, remark = decode_file(path, encoding, limit_bytes)
    if not text.strip() and not may_be_empty:
        raise InputError(f"{path_name(path)} is empty")
    if remark:
        on_note(f"{remark}: {path_name(path)}")
    return text


def decode_file(path: Path, encoding: str | None, limit_bytes: int = limits.TEXT_BYTES) -> tuple[str, str | None]:
    """Returns a plain text file's text, and any remark on its encoding."""
    if (data := _read_bytes(path, limit_bytes, limit_bytes)).startswith(PACKED):
        kind = "a PDF" if data.startswith(PDF_SIGNATURE) else "a zip archive or an Office document"
        raise InputError(f"{path_name(path)} is {kind}, not text: convert it first")
    return decode_text(data, path_name(path), encoding)


def path_name(path: Path | str) -> str:
    """The path as valid Unicode. A byte that is not UTF-8 is written as `\\xNN`, so that names stay distinct."""
    return os.fsencode(path).decode(errors="backslashreplace")


def cannot_read(path: Path, error: Exception) -> InputError:
    return InputError(f"cannot read {path_name(path)}: {getattr(error, 'strerror', error)}")


def hash_files(paths: Iterable[Path]) -> str:
    hashed = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hashed.update(piece)
    return hashed.hexdigest()


def _read_bytes(path: Path, limit_bytes: int, packed_limit_bytes: int) -> bytes:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
            most_bytes = packed_limit_bytes if data.startswith(PACKED) else limit_bytes * (1 + _is_wide(data))
            while len(data) <= most_bytes and (more := file.read(max(len(data), _HEAD_BYTES))):
                data += more
    except (OSError, ValueError) as error:
        raise cannot_read(path, error) from None
    _check_size(data, path_name(path), limit_bytes, packed_limit_bytes)
    return data


def _check_size(data: bytes, name: str, limit_bytes: int, packed_limit_bytes: int) -> None:
    """A PDF or an Office file has a limit of its own, since most of it is often pictures."""
    head = data[:_HEAD_BYTES]
    if head.startswith(PACKED):
        # A large archive is reported as an archive, so that its folder can be read without it.
        if len(data) > packed_limit_bytes and not head.startswith(PDF_SIGNATURE) and b"[Content_Types]" not in head:
            raise InputError(f"{name} is an archive, not text: unpack it first")
        limits.check_bytes(name, len(data), packed_limit_bytes)
        return
    width = 1 + _is_wide(head)
    # A large binary file is reported as binary, so that its folder can be read without it.
    if len(data) > limit_bytes and (b"\0" if width == 1 else bytes(8)) in head.strip(b"\0"):
        raise InputError(f"{name} is not a text file: it has NUL characters")
    limits.check_bytes(name, len(data) // width, limit_bytes)


def _is_wide(data: bytes) -> bool:
    return data.startswith(WIDE_MARKS) or data.count(0) > len(data) // 4
