"""Turns users' files into text: PDFs, Word documents, and text in any common encoding. Also hashes weight files."""

import codecs
import contextlib
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from evoke_dist.api import limits
from evoke_dist.documents.formats import pdf, word
from evoke_dist.errors import InputError

OnNote = Callable[[str], None]

_HEAD_BYTES = 1 << 16
_PACKED = (pdf.SIGNATURE, word.SIGNATURE, word.OLD_SIGNATURE)
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE's begins like the first
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_NON_ASCII_WORD = re.compile(rb"(?<!\w)\w*+[\x80-\xff][\w\x40-\xff]*")
# Rare encodings are left out, because they win on short texts by chance. `--encoding` takes them all.
_GUESSED = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "iso2022_jp_2"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "cp866", "koi8-r", "iso8859-2"),
    *("iso8859-5", "gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)
_log = logging.getLogger(__name__)


def decode_document(data: bytes, name: str, encoding: str | None = None) -> str:
    """The text of a file in any supported format, which its first bytes tell. Errors refer to the file as `name`."""
    _check_size(data, name, limits.TEXT_BYTES, limits.FILES_BYTES)
    return _decode_document(data, name, check_encoding(encoding))[0]


def read_document(path: Path, encoding: str | None) -> tuple[str, str | None]:
    """Like `decode_document`, and also returns any remark on how the file was read."""
    return _decode_document(_read_bytes(path, limits.TEXT_BYTES, limits.FILES_BYTES), path_name(path), encoding)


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
    if (data := _read_bytes(path, limit_bytes, limit_bytes)).startswith(_PACKED):
        kind = "a PDF" if data.startswith(pdf.SIGNATURE) else "a zip archive or an Office document"
        raise InputError(f"{path_name(path)} is {kind}, not text: convert it first")
    return _decode_text(data, path_name(path), encoding)


def _decode_document(data: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    if not data.startswith(_PACKED):
        return _decode_text(data, name, encoding)
    text, remark = (
        pdf.to_markdown(data, name) if data.startswith(pdf.SIGNATURE) else (word.to_markdown(data, name), None)
    )
    limits.check_bytes(f"the text in {name}", len(text.encode()), limits.TEXT_BYTES)
    return text, remark


def _decode_text(data: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    """`encoding` applies unless the data is UTF-8 or has a BOM."""
    remark = None
    if _is_utf8(data):
        if encoding and not data.isascii() and not codecs.lookup(encoding).name.startswith("utf-8"):
            remark = f"Read as UTF-8, not {encoding}, being valid UTF-8"
        encoding = "utf-8"
    elif (marked := data.startswith(_WIDE_MARKS)) or not encoding:
        import chardet  # slow to import, and rarely needed

        # The ASCII around a few foreign words, such as JSON or code, would outweigh them.
        sample = data if marked or b"\0" in data else b" ".join(_NON_ASCII_WORD.findall(data)) or data
        encoding = chardet.detect(
            sample, max_bytes=len(sample), include_encodings=_GUESSED, no_match_encoding=None, compat_names=False
        )["encoding"]
        if not encoding:
            raise InputError(f"{name} is not a text file, or has a rare encoding that --encoding must name")
        remark = None if marked else f"Read as {encoding}, which is a guess (--encoding sets another)"
    try:
        text = data.decode(encoding).lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{name} is not valid {encoding} on line {line}: mend it, or set --encoding") from None
    if control := _CONTROL.search(text):
        found = "a NUL character" if control[0] == "\0" else f"the control character U+{ord(control[0]):04X}"
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"{name} is not a text file: read as {encoding}, it has {found} on line {line}")
    return text, remark


def check_encoding(encoding: str | None) -> str | None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise InputError(f"unknown encoding {encoding!r}: give a name such as cp1252, gb18030 or shift_jis") from None
    return encoding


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
            most_bytes = packed_limit_bytes if data.startswith(_PACKED) else limit_bytes * (1 + _is_wide(data))
            while len(data) <= most_bytes and (more := file.read(max(len(data), _HEAD_BYTES))):
                data += more
    except (OSError, ValueError) as error:
        raise cannot_read(path, error) from None
    _check_size(data, path_name(path), limit_bytes, packed_limit_bytes)
    return data


def _check_size(data: bytes, name: str, limit_bytes: int, packed_limit_bytes: int) -> None:
    """A PDF or a Word document has a limit of its own, since most of it is often pictures."""
    head = data[:_HEAD_BYTES]
    if head.startswith(_PACKED):
        # A large archive is reported as an archive, so that its folder can be read without it.
        if len(data) > packed_limit_bytes and not head.startswith(pdf.SIGNATURE) and b"word/" not in head:
            raise InputError(f"{name} is an archive or an Office file, not text: convert it first")
        limits.check_bytes(name, len(data), packed_limit_bytes)
        return
    width = 1 + _is_wide(head)
    # A large binary file is reported as binary, so that its folder can be read without it.
    if len(data) > limit_bytes and (b"\0" if width == 1 else bytes(8)) in head.strip(b"\0"):
        raise InputError(f"{name} is not a text file: it has NUL characters")
    limits.check_bytes(name, len(data) // width, limit_bytes)


def _is_wide(data: bytes) -> bool:
    return data.startswith(_WIDE_MARKS) or data.count(0) > len(data) // 4


def _is_utf8(data: bytes) -> bool:
    """UTF-16 and ISO-2022 can be valid UTF-8 too, so their NULs and escapes rule it out."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return data.count(0) <= max(len(data) // 16, 1) and not (data.isascii() and b"\x1b$" in data)
