"""Tables for a terminal or a pipe. Whatever is in them is printed as plain text, and rich is too slow for long ones."""

import re
import shutil
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

_GAP = "  "
_PIPE_COLUMNS = 160
_LEAST_LAST_COLUMNS = 24
_UNUSUAL = re.compile("[^ -~]")


def shown(text: str) -> str:
    """Line ends, escapes and other unprintable characters are written as Python would."""
    return text if text.isprintable() else _UNUSUAL.sub(lambda it: _escaped(it[0]), text)


def columns() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_COLUMNS


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], cuts_last: bool = False) -> str:
    """Whole numbers go to the right. With `cuts_last`, the last column ends at the screen's edge."""
    *first, last = zip(heads, *rows, strict=True)
    laid = [_aligned(column) for column in first]
    room = max(columns() - sum(_width(column[0]) + len(_GAP) for column in laid), _LEAST_LAST_COLUMNS)
    laid.append([_cut(cell, room) for cell in map(_written, last)] if cuts_last else _aligned(last))
    return "\n".join([_GAP.join(line).rstrip() for line in zip(*laid, strict=True)][not any(heads) :])


def pairs(fields: dict[str, object]) -> str:
    return table(
        ["", ""], ((name, f"{value:,}" if isinstance(value, int) else value) for name, value in fields.items())
    )


def _aligned(column: Sequence[object]) -> list[str]:
    """The first cell is the head."""
    cells = list(map(_written, column))
    widths = list(map(_width, cells))
    most, justify = max(widths), str.rjust if all(isinstance(cell, int) for cell in column[1:]) else str.ljust
    return [justify(cell, len(cell) + most - width) for cell, width in zip(cells, widths, strict=True)]


def _written(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else shown(str(cell))


def _cut(text: str, room: int) -> str:
    if _width(text) <= room:
        return text
    return (text[: room - 1] if text.isascii() else set_cell_size(text, room - 1)) + "\u2026"


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
