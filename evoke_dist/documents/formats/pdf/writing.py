"""Writes a PDF's pages as Markdown-like text. Large or bold lines become headings, and wide gaps end paragraphs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from evoke_client.errors import InputError
from evoke_dist.documents.formats import markdown
from evoke_dist.documents.formats.pdf import direction
from evoke_dist.documents.formats.pdf.cells import is_figure
from evoke_dist.documents.formats.pdf.hyphens import Hyphens
from evoke_dist.documents.formats.pdf.page import Line, Table, text_of
from evoke_dist.documents.formats.pdf.reading import read_pages
from evoke_dist.documents.outline import BETWEEN_PAGES

_MAX_HEADING_CHARACTERS = 100
_HEADING_SIZE_RATIO = 1.12
_PARAGRAPH_GAP_RATIO = 1.3
_MARGIN_LINES = 2  # at the top or the bottom of a page
_MIN_REPEATS = 3
_LEADER = re.compile(r"(?:\. ?){4}")

_Style = tuple[float, bool]  # a size in points, and whether it is bold


@dataclass(frozen=True, slots=True)
class _Text:
    """A line without its words' places, which would take too much memory for a whole document."""

    text: str
    style: _Style
    baseline: float


def to_markdown(data: bytes, name: str) -> tuple[str, str | None]:
    """Returns the text, with a page break after each page but the last, and a remark if pages were left out."""
    pages = list[list[_Text | Table]]()
    has_scans = False
    for page in read_pages(data, name):
        pages.append([_text(each, page.is_right_to_left) if isinstance(each, Line) else each for each in page.blocks])
        has_scans |= page.is_scan
    if not any(pages):
        cause = "is a scan, with no text: run OCR on it first" if has_scans else "is a PDF with no text"
        raise InputError(f"{name} {cause}")
    for earlier, later in pairwise(pages):
        _continue_table(earlier, later)
    writer = _Writer(pages)
    text = BETWEEN_PAGES.join("\n\n".join(writer.blocks(page)) for page in pages)
    return f"{text}\n", "Left out the pages that are scans, with no text" if has_scans else None


def _text(line: Line, is_page_right_to_left: bool) -> _Text:
    return _Text(text_of(line.words, is_page_right_to_left), (line.size_points, line.is_bold), line.baseline)


def _continue_table(earlier: Sequence[_Text | Table], later: Sequence[_Text | Table]) -> None:
    """Gives a table that goes on from the page before that table's header and columns."""
    above = next((each for each in earlier[::-1][: _MARGIN_LINES + 1] if isinstance(each, Table)), None)
    below = next((each for each in later[: _MARGIN_LINES + 1] if isinstance(each, Table)), None)
    if not above or not below:
        return
    header = above.rows[markdown.header_index(above.rows)]
    if sum(map(is_figure, below.rows[0])) <= sum(map(is_figure, header)):  # it has a header of its own
        return
    places = [
        [at for at, (left, right) in enumerate(above.columns) if left < (start + end) / 2 < right or start < left < end]
        for start, end in below.columns
    ]
    if all(places) and len({each[0] for each in places}) == len(places):
        by_place = [{each[0]: cell for each, cell in zip(places, row, strict=True)} for row in below.rows]
        below.rows = [header, *([cells.get(at, "") for at in range(len(header))] for cells in by_place)]
        below.columns = above.columns


class _Writer:
    def __init__(self, pages: Sequence[Sequence[_Text | Table]]) -> None:
        lines = [each for page in pages for each in page if isinstance(each, _Text)]
        self._levels = _heading_levels([each for page in pages for each in page])
        self._hyphens = Hyphens([line.text for line in lines])
        margins = (each for page in pages for each in {*page[:1], *page[-1:]} if isinstance(each, _Text))
        self._margin_counts = Counter(line.text for line in margins)

    def blocks(self, page: Sequence[_Text | Table]) -> Iterator[str]:
        lines = [each for each in page if isinstance(each, _Text)]
        gaps = (abs(above.baseline - below.baseline) for above, below in pairwise(lines))
        spacings = sorted(gap for gap, line in zip(gaps, lines, strict=False) if gap >= line.style[0])
        usual_gap = spacings[len(spacings) // 4] if spacings else 0.0
        for _, group in groupby(page, key=type):
            blocks = list(group)
            yield from (self._table(each) for each in blocks if isinstance(each, Table))
            yield from self._paragraphs([each for each in blocks if isinstance(each, _Text)], usual_gap)

    def _table(self, table: Table) -> str:
        rows = [[self._hyphens.mended(cell) for cell in row] for row in table.rows]
        if direction.is_right_to_left("".join(cell for row in rows for cell in row)):
            rows = [row[::-1] for row in rows]
        return markdown.titled_table(rows)

    def _paragraphs(self, lines: Sequence[_Text], usual_gap: float) -> Iterator[str]:
        first = 0
        for at, line in enumerate(lines):
            if at + 1 < len(lines) and self._goes_on(line, lines[at + 1], usual_gap):
                continue
            text = self._hyphens.mended("\n".join(each.text for each in lines[first : at + 1]))
            first = at + 1
            level = self._levels.get(line.style)
            yield markdown.heading(level, text) if level and self._is_title(text) else markdown.paragraph(text)

    def _goes_on(self, line: _Text, below: _Text, usual_gap: float) -> bool:
        if self._levels.get(line.style) != self._levels.get(below.style):
            return False
        if line.text.endswith("-") and below.text[0].islower() and line.style == below.style:  # in the next column
            return True
        return abs(line.baseline - below.baseline) <= max(usual_gap, line.style[0]) * _PARAGRAPH_GAP_RATIO

    def _is_title(self, text: str) -> bool:
        """A line of a table of contents is none, nor is one that stands at the top or the bottom of many pages."""
        if len(text) > _MAX_HEADING_CHARACTERS or text.endswith((".", ",")) or _LEADER.search(text):
            return False
        return any(map(str.isalpha, text)) and self._margin_counts[text] < _MIN_REPEATS


def _heading_levels(blocks: Sequence[_Text | Table]) -> dict[_Style, int]:
    characters = Counter[_Style]()
    for block in blocks:
        if isinstance(block, Table):
            characters[block.size_points, False] += sum(len(cell) for row in block.rows for cell in row)
        else:
            characters[block.style] += len(block.text)
    body_points, is_body_bold = characters.most_common(1)[0][0]
    marked = [
        (size, is_bold)
        for size, is_bold in sorted(characters, reverse=True)
        if size > body_points * _HEADING_SIZE_RATIO or (size >= body_points and is_bold and not is_body_bold)
    ]
    return {style: level for level, style in enumerate(marked, 1)}
