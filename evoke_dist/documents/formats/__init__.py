"""One module for each family of formats. A source's name selects one, by its suffix."""

import os
from collections.abc import Iterable

from evoke_dist.documents.formats import code, html, markdown, pdf, prose, records, tables
from evoke_dist.documents.outline import PAGE_BREAK, Outline, Section

_HTML = (".html", ".htm", ".xhtml")


def visible_text(text: str, name: str | None) -> str:
    """The text that the model is to read. A web page that shows no text is read as it is."""
    return (html.to_markdown(text) or text) if _suffix(name) in _HTML else text


def find_outline(text: str, name: str | None) -> Outline:
    """The structure of the text that `visible_text` returned. A text that does not parse just has fewer sections."""
    suffix = _suffix(name)
    if suffix in code.GRAMMARS:
        return Outline(_in_order(code.sections(text, suffix)))
    if suffix in (".csv", ".tsv"):
        return Outline(_in_order(tables.sections(text, "\t" if suffix == ".tsv" else ",")))
    if suffix in (".json", ".jsonc", ".geojson"):
        return Outline(_in_order(records.json_sections(text)))
    if suffix in (".jsonl", ".ndjson"):
        return Outline(_in_order(records.json_lines_sections(text)))
    is_pdf = suffix == ".pdf" or (not suffix and pdf.BETWEEN_PAGES in text)  # one that was piped, or renamed
    converted = is_pdf or suffix in (*_HTML, ".docx")
    found = prose.sections(text, plain_titles=not (converted and markdown.has_heading(text)))
    if is_pdf:
        return Outline(_in_order([*found, *_page_starts(text)]), first_line=None, first_page=1)
    return Outline(tuple(found), first_line=None if converted else 1)


def _suffix(name: str | None) -> str:
    return os.path.splitext(name or "")[1].lower()


def _in_order(sections: Iterable[Section]) -> tuple[Section, ...]:
    return tuple(sorted(sections, key=lambda section: (section.start, -section.end)))


def _page_starts(text: str) -> Iterable[Section]:
    """An empty section at each page break makes a block end there, so that a block has one page."""
    at = -1
    while (at := text.find(PAGE_BREAK, at + 1)) >= 0:
        yield Section(at, at, at)
