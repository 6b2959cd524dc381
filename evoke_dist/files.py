"""Reads users' text files however they were saved, and fingerprints their weights."""

import codecs
import sys
from collections.abc import Iterable
from pathlib import Path

import xxhash

from evoke_dist.errors import InputError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_FORMATS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip archive or an Office document"}
_CONTROLS = dict.fromkeys(set(range(32)) - set(b"\t\n\r\f\v\b\a\x1a\x1b"))


def read_text(path: Path, may_be_empty: bool = False) -> str:
    """The file's text with Unix line ends. The path `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    for signature, kind in _FORMATS.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {kind}, not text: convert it first")
    text = _decode(data)
    if text is None or len(text.translate(_CONTROLS)) < len(text):
        raise InputError(f"{path} is not a text file")
    if not text.strip() and not may_be_empty:
        raise InputError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def hash_files(paths: Iterable[Path]) -> str:
    hashed = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hashed.update(piece)
    return hashed.hexdigest()


def _decode(data: bytes) -> str | None:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data.count(0) > len(data) // 4:  # UTF-16 without its mark
        encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            return None
    # Detectors guess wildly on text that is nearly all ASCII, which is almost always Western.
    if sum(byte > 127 for byte in data[:65536]) <= len(data[:65536]) // 4:
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            pass
    import charset_normalizer  # slow to import, and rarely needed

    guess = charset_normalizer.from_bytes(data).best()
    return None if guess is None else str(guess)
