"""Reads the tables whose cells have lines around them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from evoke_dist.documents.formats.pdf.cells import CellWriter
from evoke_dist.documents.formats.pdf.page import Line, Table, Word
from evoke_dist.documents.formats.pdf.rules import Grid, divides

_MAX_CELL_WORDS = 400  # a larger box is a frame around running text
_GUTTER = 1.5  # of the font's size

_Slot = tuple[int, int]  # a row, counted from the bottom, and a column


def with_table(blocks: Sequence[Line | Table], grid: Grid, writer: CellWriter) -> list[Line | Table]:
    """If the grid is a table, that takes the place of the words in it."""
    xs = grid.column_edges()
    ys = grid.row_edges()
    origins = _origins(grid, xs, ys)
    cells = defaultdict[_Slot, list[Word]](list)
    outside = list[Line | Table]()
    first = None
    for block in blocks:
        if isinstance(block, Table):
            outside.append(block)
            continue
        left_over = list[Word]()
        for word in block.words:
            slot = (bisect_right(ys, word.middle) - 1, bisect_right(xs, (word.left + word.right) / 2) - 1)
            (cells[origins[slot]] if slot in origins else left_over).append(word)
        if left_over:
            outside.append(Line(left_over, block.baseline, block.size_points, block.is_bold, block.is_running))
        if first is None and cells:
            first = len(outside)
    if first is None or not _is_table(cells, writer):
        return list(blocks)
    columns = sorted({column for _, column in cells})
    rows = list[list[str]]()
    filled_rows = sorted({row for row, _ in cells}, reverse=True)
    for row in filled_rows:
        slots = [origins[row, column] for column in columns]
        words = [cells.get(slot, []) for slot in slots]
        is_merged = any(slot[0] != row or origins.get((row - 1, slot[1])) == slot for slot in slots)
        rows += [writer.row(words)] if is_merged else writer.rows(words, len(filled_rows))
    outside.insert(first, Table(rows, [(xs[column], xs[column + 1]) for column in columns], writer.size_points))
    return outside


def _origins(grid: Grid, xs: Sequence[float], ys: Sequence[float]) -> dict[_Slot, _Slot]:
    """For each slot, the one at the top left of its cell. Where a line is missing, two slots are one cell."""
    origins = dict[_Slot, _Slot]()
    for row in reversed(range(len(ys) - 1)):
        for column, (left, right) in enumerate(pairwise(xs)):
            if column and not divides(grid.verticals, left, (ys[row] + ys[row + 1]) / 2):
                origins[row, column] = origins[row, column - 1]
            elif (row + 1, column) in origins and not divides(grid.horizontals, ys[row + 1], (left + right) / 2):
                origins[row, column] = origins[row + 1, column]
            else:
                origins[row, column] = (row, column)
    return origins


def _is_table(cells: dict[_Slot, list[Word]], writer: CellWriter) -> bool:
    """Where cells have wide gaps in them, the lines are not those between the columns."""
    if len({row for row, _ in cells}) < 2 or len({column for _, column in cells}) < 2:
        return False
    if max(map(len, cells.values())) > _MAX_CELL_WORDS:
        return False
    lines = [line for words in cells.values() for line in writer.lines(words)]
    gutter = _GUTTER * writer.size_points
    divided = sum(any(word.left - before.right > gutter for before, word in pairwise(line)) for line in lines)
    return divided < max(2, len(lines) / 10)
