"""Turns a PDF into Markdown-like text. Large or bold lines become headings, and wide gaps end paragraphs."""

import ctypes
import math
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from evoke_dist.api import limits
from evoke_dist.documents.formats import markdown
from evoke_dist.documents.outline import PAGE_BREAK
from evoke_dist.errors import InputError

SIGNATURE = b"%PDF-"
BETWEEN_PAGES = f"\n{PAGE_BREAK}\n\n"

_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\xad\ufffe\uffff]")  # PDFium writes a line's last hyphen as one of these
_LIGATURES = str.maketrans({"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"})
_MAX_HEADING_CHARACTERS = 100
_HEADING_SIZE_RATIO = 1.12
_PARAGRAPH_GAP_RATIO = 1.3


@dataclass(frozen=True, slots=True)
class _Line:
    text: str
    size_points: float
    bold: bool
    first_baseline: float  # a line that ends in a hyphen comes joined to the next one
    last_baseline: float


def to_markdown(data: bytes, name: str) -> tuple[str, str | None]:
    """Returns the text, with a page break after each page but the last, and a remark if pages were left out."""
    pages, scans = _read_pages(data, name)
    if not any(pages):
        cause = "is a scan, with no text: run OCR on it first" if scans else "is a PDF with no text"
        raise InputError(f"{name} {cause}")
    styles = Counter[tuple[float, bool]]()
    for line in (line for page in pages for line in page):
        styles[line.size_points, line.bold] += len(line.text)
    body_points, body_bold = styles.most_common(1)[0][0]
    marked = [
        (size, bold)
        for size, bold in sorted(styles, reverse=True)
        if size > body_points * _HEADING_SIZE_RATIO or (size >= body_points and bold and not body_bold)
    ]
    levels = {style: level for level, style in enumerate(marked, 1)}
    text = BETWEEN_PAGES.join("\n\n".join(_paragraphs(page, levels)) for page in pages)
    return f"{text}\n", "Left out the pages that are scans, with no text" if scans else None


def _read_pages(data: bytes, name: str) -> tuple[list[list[_Line]], int]:
    """Returns each page's lines, and the number of pages that have only pictures."""
    import pypdfium2  # imported late, so that commands start faster

    pages, scans, characters = list[list[_Line]](), 0, 0
    try:
        with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(data)) as document:
            for page in document:
                with closing(page), closing(page.get_textpage()) as text_page:
                    characters += text_page.count_chars()
                    limits.check_bytes(f"the text in {name}", characters, limits.TEXT_BYTES)
                    pages.append(list(_lines(text_page)))
                    scans += not pages[-1] and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is locked with a password: save a copy without one") from None
        raise InputError(f"{name} is a PDF that is damaged or incomplete") from None
    return pages, scans


def _lines(text_page: Any) -> Iterator[_Line]:
    start = 0  # PDFium counts in UTF-16 units
    for line in text_page.get_text_range(errors="replace").split("\n"):
        if text := " ".join(_UNPRINTABLE.sub("", line).translate(_LIGATURES).split()):
            ends = (start + len(line) - len(line.lstrip()), start + _utf16_length(line.rstrip()) - 1)
            sizes, bolds, baselines = zip(*(_look(text_page, at) for at in ends), strict=True)
            yield _Line(text, min(sizes), all(bolds), *baselines)
        start += _utf16_length(line) + 1


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _look(text_page: Any, text_index: int) -> tuple[float, bool, float]:
    """A character's size in points, whether it is bold, and the height of its baseline."""
    from pypdfium2 import raw

    at = raw.FPDFText_GetCharIndexFromTextIndex(text_page, text_index)
    matrix, font, x, y = raw.FS_MATRIX(), ctypes.create_string_buffer(128), ctypes.c_double(), ctypes.c_double()
    raw.FPDFText_GetMatrix(text_page, at, matrix)
    raw.FPDFText_GetFontInfo(text_page, at, font, len(font), None)
    raw.FPDFText_GetCharOrigin(text_page, at, x, y)
    size_points = raw.FPDFText_GetFontSize(text_page, at) * math.hypot(matrix.c, matrix.d)
    return round(size_points, 1), b"bold" in font.value.lower(), y.value


def _paragraphs(lines: Sequence[_Line], levels: dict[tuple[float, bool], int]) -> Iterator[str]:
    gaps = [abs(above.last_baseline - below.first_baseline) for above, below in pairwise(lines)]
    spacings = sorted(gap for gap, line in zip(gaps, lines, strict=False) if gap >= line.size_points)
    usual_gap = spacings[len(spacings) // 4] if spacings else 0.0
    first = 0
    for at, line in enumerate(lines):
        level = levels.get((line.size_points, line.bold))
        if at + 1 < len(lines) and level == levels.get((lines[at + 1].size_points, lines[at + 1].bold)):
            widest_gap = max(usual_gap, line.size_points) * _PARAGRAPH_GAP_RATIO
            if gaps[at] <= widest_gap:
                continue
        text, first = "\n".join(each.text for each in lines[first : at + 1]), at + 1
        is_heading = (
            len(text) <= _MAX_HEADING_CHARACTERS and not text.endswith((".", ",")) and any(map(str.isalpha, text))
        )
        yield markdown.heading(level, text) if level and is_heading else markdown.paragraph(text)
