"""Reads users' text files in any common encoding, and hashes weight files."""

import codecs
import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from evoke_dist.api import limits
from evoke_dist.errors import InputError

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_HEAD_BYTES = 1 << 16
_FORMATS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip archive or an Office document"}
_CONTROLS = dict.fromkeys(set(range(32)) - set(b"\t\n\r\f\v\b\a\x1a\x1b"))


class NotTextError(InputError):
    """A file is empty, or is not text."""


def read_documents(path: Path, on_skip: Callable[[str], None]) -> dict[str, str]:
    """Reads a file or a folder into {name: text}. In a folder, it skips hidden files and files that are not text."""
    if not os.path.isdir(path):
        return {_name(path): read_text(path)}
    texts, size_bytes = dict[str, str](), 0
    for folder, folders, names in os.walk(path, onerror=lambda error: on_skip(str(_unreadable(error.filename, error)))):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in sorted(Path(folder, name) for name in names if not name.startswith(".")):
            try:
                if file.is_file():
                    size_bytes += len(texts.setdefault(_name(file), read_text(file)))
            except NotTextError as error:
                on_skip(str(error))
            limits.check_bytes(f"the text in {path}", size_bytes, limits.FILES_BYTES)
    if not texts:
        raise InputError(f"the folder {path} has no text files")
    return texts


def read_text(path: Path, may_be_empty: bool = False, limit_bytes: int = limits.TEXT_BYTES) -> str:
    """Returns the file's text with Unix line endings. The path `-` means standard input."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
            wide = data.count(0) > len(data) // 4
            while len(data) <= limit_bytes * (1 + wide) and (more := file.read(max(len(data), _HEAD_BYTES))):
                data += more
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    for signature, kind in _FORMATS.items():
        if data.startswith(signature):
            raise NotTextError(f"{path} is {kind}, not text: convert it first")
    if not wide and b"\0" in data[:_HEAD_BYTES] and not data.startswith(tuple(mark for mark, _ in _BOMS)):
        raise NotTextError(f"{path} is not a text file")
    limits.check_bytes(str(path), len(data) // (1 + wide), limit_bytes)
    text = _decode(data)
    if text is None or len(text.translate(_CONTROLS)) < len(text):
        raise NotTextError(f"{path} is not a text file")
    if not text.strip() and not may_be_empty:
        raise NotTextError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def hash_files(paths: Iterable[Path]) -> str:
    hashed = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hashed.update(piece)
    return hashed.hexdigest()


def _name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _unreadable(path: object, error: Exception) -> InputError:
    return InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}")


def _decode(data: bytes) -> str | None:
    encoding = next((encoding for mark, encoding in _BOMS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data.count(0) > len(data) // 4:  # UTF-16 without a BOM
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            return None
    # Encoding detectors are unreliable on text that is nearly all ASCII. Such text is almost always Windows-1252.
    if sum(byte > 127 for byte in data[:65536]) <= len(data[:65536]) // 4:
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            pass
    import charset_normalizer  # slow to import, and rarely needed

    guess = charset_normalizer.from_bytes(data).best()
    return None if guess is None else str(guess)
