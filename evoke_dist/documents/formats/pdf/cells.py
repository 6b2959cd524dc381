"""Turns the words in a table's cells into rows of text, however the cells were found."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evoke_dist.documents.formats.pdf.page import Word, text_of

Cells = list[list[Word]]  # the words in each column of one row

_FEW_ROWS = 3  # a header, a body and a total
_WORDY = re.compile(r"[^\W\d_]{2}")


@dataclass(frozen=True, slots=True)
class CellWriter:
    size_points: float
    is_page_right_to_left: bool

    def row(self, cells: Cells) -> list[str]:
        return [self._text(cell) for cell in cells]

    def rows(self, cells: Cells, table_rows: int) -> Iterator[list[str]]:
        """Several lines are one row of wrapped cells, unless they have figures or labels, which are never wrapped.

        Where the table would otherwise have few rows, they are also divided if none goes on in lower case.
        """
        columns = [self.lines(cell) for cell in cells]
        filled = [lines for lines in columns if lines]
        if len(filled) < 2 or len(filled[0]) < 2:
            yield self.row(cells)
            return
        heights = [line[0].middle for line in filled[0]]
        unwrapped = {round(line[0].middle) for lines in filled for line in lines if _is_never_wrapped(line)}
        certain = [top for top in heights if any(abs(top - each) < self.size_points / 2 for each in unwrapped)]
        is_several = len(certain) >= max(2, len(heights) / 2)
        is_several |= table_rows <= _FEW_ROWS and not any(line[0].text[0].islower() for line in filled[0])
        floors = [top + self.size_points / 2 for top in heights[1:]] if is_several else []
        for ceiling, floor in zip([float("inf"), *floors], [*floors, float("-inf")], strict=True):
            yield self.row([[word for word in cell if floor < word.middle <= ceiling] for cell in cells])

    def lines(self, words: Sequence[Word]) -> list[list[Word]]:
        lines = list[list[Word]]()
        for word in sorted(words, key=lambda each: -each.middle):
            if not lines or lines[-1][0].middle - word.middle > self.size_points / 2:
                lines.append([])
            lines[-1].append(word)
        return [sorted(line, key=lambda word: word.left) for line in lines]

    def _text(self, cell: Sequence[Word]) -> str:
        return "\n".join(text_of(line, self.is_page_right_to_left) for line in self.lines(cell))


def is_figure(text: str) -> bool:
    """A number, an amount or a mark."""
    return bool(text) and not _WORDY.search(text)


def _is_never_wrapped(line: Sequence[Word]) -> bool:
    return line[-1].text.endswith(":") or all(is_figure(word.text) for word in line)
