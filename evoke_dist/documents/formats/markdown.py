"""Writes the Markdown-like text that web pages, notebooks, Office files and PDFs are turned into."""

import re
from collections.abc import Sequence

_HEADING = re.compile(r"^#{1,6} ", re.MULTILINE)
_LOOKS_LIKE_MARKUP = re.compile(r"^(?=#{1,6} |```|~~~|[-=]+$)", re.MULTILINE)
_MAX_TITLE_ROWS = 10


def heading(level: int, title: str) -> str:
    return f"{'#' * min(level, 6)} {' '.join(title.split())}"


def has_heading(text: str) -> bool:
    return bool(_HEADING.search(text))


def paragraph(text: str) -> str:
    """Escapes the lines that would be taken for a heading or a fence."""
    return _LOOKS_LIKE_MARKUP.sub(r"\\", text)


def fenced(text: str) -> str:
    fence = "~~~~" if "```" in text else "```"
    return f"{fence}\n{text}\n{fence}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    width = max(map(len, rows))
    lines = [[*rows[0], *[""] * (width - len(rows[0]))], ["---"] * width, *rows[1:]]
    return "\n".join(f"| {' | '.join(map(_cell, cells))} |" for cells in lines)


def titled_table(rows: Sequence[Sequence[str]]) -> str:
    """The rows above the header are written as paragraphs, in which a merged cell stands once."""
    first = header_index(rows)
    titles = [paragraph(" ".join(" ".join(dict.fromkeys(row)).split())) for row in rows[:first]]
    return "\n\n".join([*titles, table(rows[first:])])


def header_index(rows: Sequence[Sequence[str]]) -> int:
    """The first row that fills at least half of the columns, with more than one text."""
    for at, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if 2 * sum(map(bool, row)) >= len(row) and (len(set(row) - {""}) > 1 or not row[0]):
            return at
    return 0


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")
