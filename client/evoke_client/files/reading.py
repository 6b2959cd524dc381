"""Reads users' files as text, within the limits on their size."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from evoke_client.api import limits
from evoke_client.errors import InputError
from evoke_client.files.encodings import WIDE_MARKS, decode_text, is_utf8

PDF_SIGNATURE = b"%PDF-"
ZIP_SIGNATURE = b"PK\x03\x04"
OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # Office's files before 2007, and its encrypted ones
PACKED = (PDF_SIGNATURE, ZIP_SIGNATURE, OLD_OFFICE_SIGNATURE)

OnNote = Callable[[str], None]
Decoded = tuple[str, str | None]  # a file's text, and any remark on how it was read
Decode = Callable[[bytes, str, str | None], Decoded]  # takes a file's bytes, its name for errors, and any encoding

_HEAD_BYTES = 1 << 16
_log = logging.getLogger("evoke_dist.files")


def read_document(path: Path, encoding: str | None, decode: Decode) -> Decoded:
    """`decode` gets the files that are not plain UTF-8."""
    data = _read_bytes(path, limits.TEXT_BYTES, limits.FILES_BYTES)
    if is_plain(data):
        return decode_text(data, path_name(path), encoding)
    return decode(data, path_name(path), encoding)


def is_plain(data: bytes) -> bool:
    return not data.startswith(PACKED) and is_utf8(data)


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


def decode_file(path: Path, encoding: str | None, limit_bytes: int = limits.TEXT_BYTES) -> Decoded:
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


def _read_bytes(path: Path, limit_bytes: int, packed_limit_bytes: int) -> bytes:
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
            most_bytes = packed_limit_bytes if data.startswith(PACKED) else limit_bytes * (1 + _is_wide(data))
            while len(data) <= most_bytes and (more := file.read(max(len(data), _HEAD_BYTES))):
                data += more
    except (OSError, ValueError) as error:
        raise cannot_read(path, error) from None
    check_size(data, path_name(path), limit_bytes, packed_limit_bytes)
    return data


def check_size(data: bytes, name: str, limit_bytes: int, packed_limit_bytes: int) -> None:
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
