"""Reads a PDF's pages with PDFium, each as its lines and tables."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pypdfium2

from evoke_client.api import limits
from evoke_client.errors import InputError
from evoke_dist.documents.formats.pdf import aligned, direction, forms, ruled, rules
from evoke_dist.documents.formats.pdf.cells import CellWriter
from evoke_dist.documents.formats.pdf.lines import read_lines
from evoke_dist.documents.formats.pdf.page import Line, Table


@dataclass(slots=True)
class Page:
    blocks: list[Line | Table]
    is_right_to_left: bool = False
    is_scan: bool = False


def read_pages(data: bytes, name: str) -> Iterator[Page]:
    """PDFium is not thread-safe, and a sandbox's worker has one thread."""
    characters = 0
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            for page in document:
                with closing(page), closing(page.get_textpage()) as text_page:
                    characters += text_page.count_chars()
                    limits.check_bytes(f"the text in {name}", characters, limits.TEXT_BYTES)
                    yield _page(page, text_page, document.formenv)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is locked with a password: save a copy without one") from None
        raise InputError(f"{name} is a PDF that is damaged or incomplete") from None


def _page(page: Any, text_page: Any, form: Any) -> Page:
    lines, quarter_turns = read_lines(text_page)
    if fields := list(forms.read_fields(page.raw, form and form.raw, quarter_turns)):
        forms.fill_in(lines, fields)
    if not lines:
        return Page([], is_scan=any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])))
    is_right_to_left = direction.is_right_to_left("".join([word.text for line in lines for word in line.words]))
    blocks: list[Line | Table] = [*lines]
    if not aligned.may_have_tables(lines):
        return Page(blocks, is_right_to_left)
    writer = CellWriter(statistics.median(line.size_points for line in lines), is_right_to_left)
    for grid in rules.read_grids(page.raw, quarter_turns):
        blocks = ruled.with_table(blocks, grid, writer)
    found = list[Line | Table]()
    for _, group in groupby(blocks, key=type):
        alike = list(group)
        found += (each for each in alike if isinstance(each, Table))
        found += aligned.with_tables([each for each in alike if isinstance(each, Line)], writer)
    return Page(found, is_right_to_left)
