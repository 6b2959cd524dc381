"""Turns the bytes of a text file, in any common encoding, into text."""

import codecs
import contextlib
import re

from evoke_client.errors import InputError

WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE's begins like the first

_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_NON_ASCII_WORD = re.compile(rb"(?<!\w)\w*+[\x80-\xff][\w\x40-\xff]*")
_COMMENT = re.compile(rb"<!--.*?(?:-->|\Z)", re.DOTALL)
_DECLARATION = re.compile(rb"""<(?:meta\s[^<>]*?charset|\?xml\s[^<>]*?encoding)\s*=\s*["']?\s*([\w.:-]+)""", re.I)
_DECLARATION_BYTES = 1 << 16
# Rare encodings are left out, because they win on short texts by chance. `--encoding` takes them all.
_GUESSED = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "iso2022_jp_2"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "cp866", "koi8-r", "iso8859-2"),
    *("iso8859-5", "gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)


def decode_text(data: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    """Returns the text, and any remark on its encoding. `encoding` applies unless the data is UTF-8 or has a BOM."""
    remark = None
    if is_utf8(data):
        if encoding and not data.isascii() and not codecs.lookup(encoding).name.startswith("utf-8"):
            remark = f"Read as UTF-8, not {encoding}, being valid UTF-8"
        encoding = "utf-8"
    elif data.startswith(WIDE_MARKS):
        encoding = _guessed(data, name)
    elif not (encoding := encoding or _declared(data, name)):
        encoding = _guessed(data, name)
        remark = f"Read as {encoding}, which is a guess (--encoding sets another)"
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


def is_utf8(data: bytes) -> bool:
    """UTF-16 and ISO-2022 can be valid UTF-8 too, so their NULs and escapes rule it out."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return data.count(0) <= max(len(data) // 16, 1) and not (data.isascii() and b"\x1b$" in data)


def _declared(data: bytes, name: str) -> str | None:
    """The encoding that a web page or an XML file declares, as browsers take it, if the data is valid in it."""
    import webencodings  # the vLLM connector imports this package without its dependencies

    head = _COMMENT.sub(b"", data[:_DECLARATION_BYTES])
    is_markup = head.lstrip().startswith(b"<") or name.lower().endswith((".html", ".htm"))
    declaration = _DECLARATION.search(head) if is_markup else None
    known = declaration and webencodings.lookup(declaration[1].decode())
    if known and not known.name.startswith("utf-16"):  # whose declaration would not be legible as ASCII
        encoding = "gb18030" if known.name == "gbk" else str(known.codec_info.name)
        with contextlib.suppress(UnicodeError, LookupError):
            data.decode(encoding)
            return encoding
    return None


def _guessed(data: bytes, name: str) -> str:
    import chardet  # slow to import, and rarely needed

    # The ASCII around a few foreign words, such as JSON or code, would outweigh them.
    is_wide = data.startswith(WIDE_MARKS) or b"\0" in data
    sample = data if is_wide else b" ".join(_NON_ASCII_WORD.findall(data)) or data
    encoding = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=_GUESSED, no_match_encoding=None, compat_names=False
    )["encoding"]
    if not encoding:
        raise InputError(f"{name} is not a text file, or has a rare encoding that --encoding must name")
    return encoding
