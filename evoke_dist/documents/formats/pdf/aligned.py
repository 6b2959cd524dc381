"""Reads the tables that have no lines between their cells, by how their words line up."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evoke_dist.documents.formats.pdf.cells import Cells, CellWriter, is_figure
from evoke_dist.documents.formats.pdf.page import Line, Table, Word

_MAX_WRAPPED_LINES = 6  # text that begins higher up than this is the page's next column
_MAX_CELL_WORDS = 4  # in a line of a table that is drawn column by column
_MAX_LONE_ROWS = 4  # in a row, of those with one cell
_MAX_STRAY_SHARE = 0.2
_MAX_DOTS = 3
_MAX_CELL_LINES = 20
_HEADERS_AND_BODIES = re.compile("(?:h[fw])+h?|(?:[fw]h)+[fw]?")
_LIST_MARKER = re.compile(r"[^\w\s]|o|\(?\w{1,4}[.)]|\d{1,3}(?:\.\d{1,3})*\.?")
# As fractions of the font's size:
_ROW_GAP = 2.4
_WRAPPED_GAP = 0.45
_OVERLAP = 0.15

_Piece = list[Word]
_Span = tuple[float, float]  # a left and a right


@dataclass(slots=True)
class _Band:
    """Lines that are drawn one after another and stand side by side, as the cells of a row do."""

    lines: list[Line]
    pieces: list[_Piece]
    top: float
    bottom: float
    is_row: bool  # it has several cells


def may_have_tables(lines: Sequence[Line]) -> bool:
    return sum(len(band.lines) for band in _bands(lines) if band.is_row) > 1


def with_tables(lines: Sequence[Line], writer: CellWriter) -> Iterator[Line | Table]:
    for bands in _stretches(_bands(lines), writer.size_points):
        table = _table(bands, writer) if bands[0].is_row else None
        if table:
            yield table
        else:
            yield from (line for band in bands for line in _plain_lines(band, writer))


def _plain_lines(band: _Band, writer: CellWriter) -> list[Line]:
    """In a form that was flattened, the values are drawn after all the labels."""
    if not band.is_row or len(band.lines) < 2:
        return band.lines
    left = min(piece[-1].right for piece in band.pieces)
    labels = [piece for piece in band.pieces if piece[0].left < left]
    if 2 * sum(piece[-1].text.endswith(":") for piece in labels) <= len(labels):
        return band.lines
    size_points = band.lines[0].size_points
    lines = writer.lines([word for piece in band.pieces for word in piece])
    return [Line(words, words[0].middle - size_points / 3, size_points) for words in lines]


def _bands(lines: Sequence[Line]) -> list[_Band]:
    bands = list[_Band]()
    for at, line in enumerate(lines):
        pieces = line.pieces()
        band = _Band([line], pieces, line.top, line.bottom, _are_cells(pieces))
        first = len(bands)
        while first and bands[first - 1].bottom < line.top - _OVERLAP * line.size_points:
            first -= 1
            if bands[first].top >= line.top - _OVERLAP * line.size_points:
                break
        beside = bands[first:]
        if beside and _is_beside(band, beside, lines[at : at + _MAX_WRAPPED_LINES]):
            band = _merged([*beside, band])
            del bands[first:]
        bands.append(band)
    return bands


def _are_cells(pieces: Sequence[_Piece]) -> bool:
    """They are not if they are a bullet or a number and its text, or if a row of dots leads to a page's number."""
    if len(pieces) < 2 or sum(word.text == "." for piece in pieces for word in piece) > _MAX_DOTS:
        return False
    if pieces[0][0].text == pieces[-1][-1].text == "*":  # a box that is typed around a text
        return False
    has_marker = len(pieces) == 2 and len(pieces[0]) == 1 and _LIST_MARKER.fullmatch(pieces[0][0].text)
    return not has_marker or _are_figures(pieces[1])


def _is_beside(band: _Band, earlier: Sequence[_Band], coming: Sequence[Line]) -> bool:
    """Whether a line that goes back up is a further cell."""
    if band.bottom > earlier[0].top + band.lines[0].size_points * _MAX_WRAPPED_LINES / 2:
        return False
    if len(earlier) <= _MAX_WRAPPED_LINES:
        return not band.lines[0].is_running
    lengths = [len(piece) for each in earlier for piece in each.pieces]
    return max(statistics.median(lengths), statistics.median(len(line.words) for line in coming)) <= _MAX_CELL_WORDS


def _merged(bands: Sequence[_Band]) -> _Band:
    merged = bands[0]
    for band in bands[1:]:
        merged.lines += band.lines
        merged.pieces += band.pieces
        merged.top = max(merged.top, band.top)
        merged.bottom = min(merged.bottom, band.bottom)
    merged.is_row = min(piece[-1].right for piece in merged.pieces) < max(piece[0].left for piece in merged.pieces)
    return merged


def _stretches(bands: Sequence[_Band], size_points: float) -> Iterator[list[_Band]]:
    """Each run of rows, with the single cells among and below them, and each other band by itself."""
    at = 0
    while at < len(bands):
        end = at + 1
        if bands[at].is_row:
            end = _end_of_rows(bands, at, size_points)
        yield list(bands[at:end])
        at = end


def _end_of_rows(bands: Sequence[_Band], first: int, size_points: float) -> int:
    end = first + 1
    fullest = bands[first]
    for at in range(first + 1, len(bands)):
        band = bands[at]
        gap = bands[at - 1].bottom - band.top
        if not -size_points < gap < _ROW_GAP * size_points or at - end >= _MAX_LONE_ROWS:
            break
        if band.is_row:
            fullest = max(fullest, band, key=lambda each: len(each.pieces))
            end = at + 1
            continue
        columns = _columns([bands[first], fullest])
        covered = [_overlapped(_span(piece), columns) for piece in band.pieces]
        if any(len(each) > 1 for each in covered) or band.lines[0].size_points > 1.1 * fullest.lines[0].size_points:
            break
        if at == end and _span(band.pieces[0])[0] > columns[0][1] and gap < _WRAPPED_GAP * size_points:
            end = at + 1  # the rest of a wrapped cell
    return end


def _table(bands: Sequence[_Band], writer: CellWriter) -> Table | None:
    rows = [band for band in bands if band.is_row]
    columns = _with_headers_joined(_columns(rows), bands)
    pieces = [piece for band in rows for piece in band.pieces]
    strays = sum(len(_overlapped(_span(piece), columns)) != 1 for piece in pieces)
    if len(columns) < 2 or strays > _MAX_STRAY_SHARE * len(pieces):
        return None
    grid = list[Cells]()
    for above, band in zip([None, *bands], bands, strict=False):
        cells = _cells(band, columns)
        if above and _is_wrapped(cells, grid[-1], above.bottom - band.top, writer):
            grid[-1] = [earlier + later for earlier, later in zip(grid[-1], cells, strict=True)]
        else:
            grid.append(cells)
    texts = [row for cells in grid for row in writer.rows(cells, len(grid))]
    return Table(texts, columns, writer.size_points) if _is_table(texts) else None


def _is_table(rows: Sequence[Sequence[str]]) -> bool:
    """Two lines of running text may have gaps in the same places by chance. Labels with their values are no table."""
    full = [row for row in rows if sum(map(bool, row)) > 1]
    if len(full) < 2 or (len(rows[0]) == 2 and sum(row[0].endswith(":") for row in full) > len(full) / 2):
        return False
    if any(cell.count("\n") >= _MAX_CELL_LINES for row in rows for cell in row):
        return False
    counts = [sum(map(bool, column)) for column in zip(*rows, strict=True)]
    if sum(count > 1 for count in counts) < max(2, len(counts) / 2):
        return False
    return len(full) > 2 or (all(rows[0]) and any(map(is_figure, rows[1])) and len(rows[0]) > 2)


def _columns(rows: Sequence[_Band]) -> list[_Span]:
    """The fullest rows come first, so that a heading over two columns does not join them."""
    columns = list[_Span]()
    for band in sorted(rows, key=lambda each: -len(each.pieces) / len(each.lines)):
        for left, right in map(_span, band.pieces):
            overlapped = _overlapped((left, right), columns)
            if not overlapped:
                columns = sorted([*columns, (left, right)])
            elif len(overlapped) == 1:
                old_left, old_right = columns[overlapped[0]]
                columns[overlapped[0]] = (min(left, old_left), max(right, old_right))
    return columns


def _with_headers_joined(columns: list[_Span], bands: Sequence[_Band]) -> list[_Span]:
    """In a wide column, figures on the right or words on the left may not reach under their header."""
    if len(bands) < 2:
        return columns
    headers = _cells(bands[0], columns)
    bodies = list(zip(*(_cells(band, columns) for band in bands[1:]), strict=True))
    kinds = "".join(map(_kind, headers, bodies))
    joins_left = set[int]()
    for run in _HEADERS_AND_BODIES.finditer(kinds):
        first, end = run.span()
        is_odd = (end - first) % 2
        if is_odd and (kinds[first] != "h" or kinds[first + 1] == "w"):  # the rows' labels, or an empty column
            first += 1
        joins_left.update(range(first + 1, end, 2))
    for at, kind in enumerate(kinds):  # a column's figures and its words may keep to different sides
        is_left_over = at and kind == "f" and headers[at - 1] and not joins_left & {at, at + 1}
        if is_left_over and not any(map(all, zip(bodies[at - 1], bodies[at], strict=True))):
            joins_left.add(at)
    joined = list[_Span]()
    for at, (left, right) in enumerate(columns):
        joined.append((joined.pop()[0] if at in joins_left else left, right))
    return joined


def _kind(header: Sequence[Word], body: Sequence[Sequence[Word]]) -> str:
    """A column with only a header is "h", one with only figures below it "f", one with words "w", and any other "-"."""
    if not header:
        return "f" if all(map(_are_figures, body)) else "w"
    return "-" if any(body) or _are_figures(header) else "h"


def _cells(band: _Band, columns: Sequence[_Span]) -> Cells:
    """A piece that reaches over several columns is divided only if each of its words keeps to one."""
    cells: Cells = [[] for _ in columns]
    for piece in band.pieces:
        own = [_overlapped((word.left, word.right), columns) for word in piece]
        overlapped = _overlapped(_span(piece), columns)
        if len(overlapped) > 1 and all(len(each) == 1 for each in own):
            for word, (column,) in zip(piece, own, strict=True):
                cells[column].append(word)
        else:
            nearest = min(range(len(columns)), key=lambda at: abs(columns[at][0] - piece[0].left))
            cells[overlapped[0] if overlapped else nearest] += piece
    return cells


def _is_wrapped(cells: Cells, above: Cells, gap: float, writer: CellWriter) -> bool:
    """Whether the words are the rest of the cells above them."""
    if cells[0] or gap > _WRAPPED_GAP * writer.size_points:
        return False
    return all(earlier and not _are_figures(later) for earlier, later in zip(above, cells, strict=True) if later)


def _are_figures(words: Sequence[Word]) -> bool:
    return all(is_figure(word.text) for word in words)


def _span(piece: _Piece) -> _Span:
    return piece[0].left, piece[-1].right


def _overlapped(span: _Span, columns: Sequence[_Span]) -> list[int]:
    return [at for at, (left, right) in enumerate(columns) if left < span[1] and span[0] < right]
