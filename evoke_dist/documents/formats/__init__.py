"""One module for each family of formats. A source's name selects one, by its suffix."""

import dataclasses
import os
from collections.abc import Iterable

from evoke_dist.documents.formats import code, html, markdown, notebook, prose, records, tables
from evoke_dist.documents.outline import BETWEEN_PAGES, PAGE_BREAK, Outline, Section

_RENDERERS = {**dict.fromkeys((".html", ".htm", ".xhtml"), html.to_markdown), ".ipynb": notebook.to_markdown}
_PAGED = (".pdf", ".pptx", ".pptm", ".ppsx")
_CONVERTED = (*_RENDERERS, *_PAGED, ".docx", ".docm", ".xlsx", ".xlsm")


def is_rendered(name: str | None) -> bool:
    """Whether `visible_text` differs from the file's own text."""
    return _suffix(name) in _RENDERERS


def is_code(name: str | None) -> bool:
    return _suffix(name) in code.GRAMMARS


def visible_text(text: str, name: str | None) -> str:
    """The text that the model is to read. A web page or a notebook that shows no text is read as it is."""
    return (_RENDERERS[_suffix(name)](text) or text) if is_rendered(name) else text


def find_outline(text: str, name: str | None) -> Outline:
    """The structure of the text that `visible_text` returned. A text that does not parse just has fewer sections."""
    suffix = _suffix(name)
    if is_code(name):
        return Outline(_in_order(code.sections(text, suffix)))
    if suffix in (".csv", ".tsv"):
        return Outline(_in_order(tables.sections(text, "\t" if suffix == ".tsv" else ",")))
    if suffix in (".json", ".jsonc", ".geojson"):
        return Outline(_in_order(records.json_sections(text)))
    if suffix in (".jsonl", ".ndjson"):
        return Outline(_in_order(records.json_lines_sections(text)))
    bare = bare_outline(text, name)
    is_converted = bare.first_line is None
    found = prose.sections(text, plain_titles=not (is_converted and markdown.has_heading(text)))
    return dataclasses.replace(bare, sections=_in_order([*found, *bare.sections]))


def bare_outline(text: str, name: str | None) -> Outline:
    """Only the text's pages or lines, which take no parsing."""
    suffix = _suffix(name)
    if suffix in _PAGED or (not suffix and BETWEEN_PAGES in text):  # a PDF that was piped, or renamed
        return Outline(tuple(_page_starts(text)), first_line=None, first_page=1)
    return Outline(first_line=None if suffix in _CONVERTED else 1)


def _suffix(name: str | None) -> str:
    return os.path.splitext(name or "")[1].lower()


def _in_order(sections: Iterable[Section]) -> tuple[Section, ...]:
    return tuple(sorted(sections, key=lambda section: (section.start, -section.end)))


def _page_starts(text: str) -> Iterable[Section]:
    """An empty section at each page break makes a block end there, so that a block has one page."""
    at = -1
    while (at := text.find(PAGE_BREAK, at + 1)) >= 0:
        yield Section(at, at, at)
