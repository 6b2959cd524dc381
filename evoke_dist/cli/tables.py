"""Tables for a terminal or a pipe. Whatever is in them is printed as plain text, and rich is too slow for long ones."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

_GAP = "  "
_PIPE_COLUMNS = 160
_LEAST_LAST_COLUMNS = 24


def shown(text: str) -> str:
    """Line ends, escapes and other unprintable characters are written as Python would."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def columns() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPE_COLUMNS


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], cuts_last: bool = False) -> str:
    """Whole numbers go to the right. With `cuts_last`, the last column ends at the screen's edge."""
    rows = list(rows)
    numeric = [all(isinstance(row[at], int) for row in rows) and bool(rows) for at in range(len(heads))]
    lines = [
        list(heads),
        *([f"{cell:,}" if isinstance(cell, int) else shown(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    room = max(columns() - sum(widths[:-1]) - len(_GAP) * (len(heads) - 1), _LEAST_LAST_COLUMNS)
    for line in lines:
        if cuts_last and _width(line[-1]) > room:
            line[-1] = set_cell_size(line[-1], room - 1) + "\u2026"
        for at, cell in enumerate(line):
            padding = " " * (widths[at] - _width(cell))
            line[at] = padding + cell if numeric[at] else cell + padding
    return "\n".join(_GAP.join(line).rstrip() for line in lines if any(heads) or line is not lines[0])


def pairs(fields: dict[str, object]) -> str:
    return table(
        ["", ""], ((name, f"{value:,}" if isinstance(value, int) else value) for name, value in fields.items())
    )


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
