"""Plain-text tables for a terminal or a pipe. rich's tables are too slow for tens of thousands of rows."""

import re
import shutil
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

_GAP = "  "
_PIPE_COLUMNS = 160
_MIN_LAST_WIDTH = 24
_SPECIAL = re.compile("[^ -~]")


def escape(text: str) -> str:
    """Escapes newlines, control characters and other unprintable characters, as Python's repr does."""
    if text.isprintable():
        return text
    return _SPECIAL.sub(lambda it: it[0] if it[0].isprintable() else ascii(it[0])[1:-1], text)


def columns() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_COLUMNS


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], truncate_last: bool = False) -> str:
    """Right-aligns columns of integers. With `truncate_last`, the last column is cut at the edge of the screen."""
    *first, last = zip(headers, *rows, strict=True)
    padded = [_aligned(column) for column in first]
    room = max(columns() - sum(_width(column[0]) + len(_GAP) for column in padded), _MIN_LAST_WIDTH)
    padded.append([_truncate(cell, room) for cell in map(_format_cell, last)] if truncate_last else _aligned(last))
    return "\n".join([_GAP.join(line).rstrip() for line in zip(*padded, strict=True)][not any(headers) :])


def pairs(fields: dict[str, object]) -> str:
    rows = ((name, f"{value:,}" if isinstance(value, int) else value) for name, value in fields.items())
    return table(["", ""], rows)


def _aligned(column: Sequence[object]) -> list[str]:
    """Pads a column's cells to one width. The first cell is the header."""
    cells = list(map(_format_cell, column))
    widths = list(map(_width, cells))
    most, justify = max(widths), str.rjust if all(isinstance(cell, int) for cell in column[1:]) else str.ljust
    return [justify(cell, len(cell) + most - width) for cell, width in zip(cells, widths, strict=True)]


def _format_cell(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else escape(str(cell))


def _truncate(text: str, room: int) -> str:
    if _width(text) <= room:
        return text
    return (text[: room - 1] if text.isascii() else set_cell_size(text, room - 1)) + "\u2026"


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
