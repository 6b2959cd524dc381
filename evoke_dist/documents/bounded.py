"""Starts the work on an untrusted document in the sandbox, with bounds that grow with the document's size.

The functions here are what the workers run. They import their libraries late, so that only the workers load them.
"""

from collections.abc import Hashable
from concurrent.futures import Future
from operator import attrgetter
from typing import Any

from evoke_client.api import limits
from evoke_client.errors import InputError
from evoke_client.files.encodings import decode_text
from evoke_client.files.reading import OLD_OFFICE_SIGNATURE, PDF_SIGNATURE, ZIP_SIGNATURE
from evoke_dist import sandbox
from evoke_dist.documents import formats
from evoke_dist.documents.outline import Outline, Section

_MIB = 1 << 20


def decode(data: bytes, name: str, encoding: str | None, caller: Hashable = None) -> Future[tuple[str, str | None]]:
    """The text of a file in any supported format, which its first bytes tell, and any remark on how it was read."""
    return sandbox.submit(
        _decode, data, name, encoding, what=f"reading {name}", bounds=_bounds(len(data)), caller=caller
    )


def visible_text(text: str, name: str | None, caller: Hashable = None) -> Future[str]:
    return sandbox.submit(_visible_text, text, name, what=f"reading {name}", bounds=_bounds(len(text)), caller=caller)


def find_outline(text: str, name: str | None, caller: Hashable = None) -> Future[tuple[Any, ...]]:
    """`as_outline` unpacks the result."""
    return sandbox.submit(_outline, text, name, what="finding sections", bounds=_bounds(len(text)), caller=caller)


def as_outline(fields: tuple[Any, ...]) -> Outline:
    sections, first_line, first_page = fields
    return Outline(tuple(Section(*each) for each in sections), first_line, first_page)


def _bounds(size_bytes: int) -> sandbox.Bounds:
    """An ordinary file needs a fraction of these."""
    memory_bytes = min(512 + 512 * size_bytes // _MIB, 2048) * _MIB
    return sandbox.Bounds(memory_bytes, cpu_seconds=min(5 + 30 * size_bytes // _MIB, 240))


def _decode(data: bytes, name: str, encoding: str | None) -> tuple[str, str | None]:
    remark = None
    if data.startswith(PDF_SIGNATURE):
        from evoke_dist.documents.formats.pdf import writing as pdf

        text, remark = pdf.to_markdown(data, name)
    elif data.startswith(ZIP_SIGNATURE):
        from evoke_dist.documents.formats.office import writing as office

        text = office.to_markdown(data, name)
    elif not data.startswith(OLD_OFFICE_SIGNATURE):
        return decode_text(data, name, encoding)
    elif "EncryptedPackage".encode("utf-16-le") in data:
        raise InputError(f"{name} is locked with a password: save a copy without one")
    else:
        raise InputError(f"{name} is in an old Office format: save it as .docx, .xlsx, .pptx or PDF")
    limits.check_bytes(f"the text in {name}", len(text.encode()), limits.TEXT_BYTES)
    return text, remark


def _visible_text(text: str, name: str | None) -> str:
    return formats.visible_text(text, name)


def _outline(text: str, name: str | None) -> tuple[Any, ...]:
    outline = formats.find_outline(text, name)
    return [*map(attrgetter(*Section.__match_args__), outline.sections)], outline.first_line, outline.first_page
