"""Finds the header and the rows of a CSV or TSV file."""

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator

from evoke_dist.documents.outline import Section

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS = 1 << 16
_SAMPLE_ROWS = 100

_Row = tuple[int, int, list[str]]  # its start, its end and its cells


def sections(text: str, usual_delimiter: str) -> list[Section]:
    """The header is the first row that fills most of the columns. Any title above it stays outside the table."""
    samples = {
        delimiter: list(itertools.islice(_rows(text[:_SAMPLE_CHARACTERS], delimiter), _SAMPLE_ROWS))
        for delimiter in usual_delimiter + _DELIMITERS
    }
    delimiter = max(samples, key=lambda each: _regularity(samples[each]))
    columns = _regularity(samples[delimiter])[1]
    filled = [
        (sum(bool(cell.strip()) for cell in cells), start, end)
        for start, end, cells in samples[delimiter]
        if len(cells) >= columns or not text.startswith(("\n", "\r"), end)  # a short row above a gap is a title
    ]
    if not filled:
        return []
    enough = min(columns // 2 + 1, max(filled)[0])
    start, header_end = next((start, end) for count, start, end in filled if count >= enough)
    rows = [Section(first, first, end, whole=True) for first, end, _ in _rows(text, delimiter) if first >= header_end]
    return [Section(start, header_end, len(text)), *rows] if rows else []


def _regularity(rows: list[_Row]) -> tuple[int, int]:
    """How many rows have the commonest number of columns, and that number. One column counts for nothing."""
    widths = Counter(len(cells) for _, _, cells in rows if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that are not blank. A row that cannot be parsed is passed over."""
    lines, start = io.StringIO(text, newline=""), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    while start < len(text):
        with contextlib.suppress(csv.Error):
            if any(map(str.strip, cells := next(reader, []))):
                yield start, lines.tell(), cells
        start = lines.tell()
