"""Turns a Word document (.docx) into Markdown-like text, by way of HTML."""

import io

from evoke_dist.api import limits
from evoke_dist.documents.formats import html
from evoke_dist.errors import InputError, TooLargeError

SIGNATURE = b"PK\x03\x04"
OLD_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # Office's files before 2007, and its encrypted ones

_MAX_XML_BYTES = 4 * limits.TEXT_BYTES
_MAX_TAGS = 2_000_000  # a parsed tag takes hundreds of bytes
_STYLES = "p[style-name='Title'] => h1:fresh"


def to_markdown(data: bytes, name: str) -> str:
    if data.startswith(OLD_SIGNATURE):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise InputError(f"{name} is locked with a password: save a copy without one")
        raise InputError(f"{name} is in an old Office format: save it as .docx, PDF or CSV")
    import mammoth  # imported late, so that commands start faster

    try:
        converted = mammoth.convert_to_html(
            _without_pictures(data, name),
            style_map=_STYLES,
            include_embedded_style_map=False,
            convert_image=lambda _: [],
        )
    except InputError:
        raise
    except Exception as error:  # the zip and XML parsers share no base class of errors
        raise InputError(f"{name} is a damaged Word document or zip archive: {error!s:.100}") from None
    return html.to_markdown(converted.value)


def _without_pictures(data: bytes, name: str) -> io.BytesIO:
    """Copies the archive's XML into a new one. No part is unpacked past the size that the archive gives for it."""
    import zipfile

    copy, tags = io.BytesIO(), 0
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(copy, "w") as slim:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        if not any(part.filename.startswith("word/") for part in parts):
            raise InputError(f"{name} is a zip archive or an Office file, but not a Word document: convert it first")
        limits.check_bytes(f"what {name} unpacks to", sum(part.file_size for part in parts), _MAX_XML_BYTES)
        for part in parts:
            if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack all at once
                raise zipfile.BadZipFile(f"Word does not use the compression of {part.filename}")
            with archive.open(part) as file:
                xml = file.read(part.file_size)
            if (tags := tags + xml.count(b"<")) > _MAX_TAGS:
                raise TooLargeError(f"{name} has more XML tags than the limit of {_MAX_TAGS:,}")
            slim.writestr(part.filename, xml)
    return copy
