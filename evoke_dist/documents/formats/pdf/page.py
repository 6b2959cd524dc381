"""What stands on a page. Distances are in points, with the text upright, and heights grow upwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from evoke_dist.documents.formats.pdf import direction

_ASCENT = 0.8  # of the font's size
_WIDE_GAP = 0.7  # of the font's size; a space is less than half of that, or 0.6 in a typewriter's font


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    def upright(self, quarter_turns: int) -> "Box":
        """For a page whose text is turned anticlockwise by that much."""
        box = self
        for _ in range(quarter_turns):
            box = Box(box.bottom, -box.right, box.top, -box.left)
        return box


@dataclass(slots=True)
class Word:
    text: str  # from left to right, whichever way it is read
    left: float
    right: float
    middle: float  # its height
    is_placed: bool = False  # it was put there by itself, on a page that otherwise has spaces between its words


@dataclass(slots=True, eq=False)
class Line:
    words: list[Word]  # from left to right
    baseline: float
    size_points: float
    is_bold: bool = False
    is_running: bool = False  # its gaps are not those between a table's cells

    @property
    def top(self) -> float:
        return self.baseline + _ASCENT * self.size_points

    @property
    def bottom(self) -> float:
        return self.top - self.size_points

    def pieces(self) -> list[list[Word]]:
        """Its words, divided at the gaps that may lie between cells."""
        found = [[self.words[0]]]
        wide_gap = _WIDE_GAP * self.size_points
        for before, word in pairwise(self.words):
            if not self.is_running and (word.is_placed or word.left - before.right > wide_gap):
                found.append([])
            found[-1].append(word)
        return found


@dataclass(slots=True, eq=False)
class Table:
    rows: list[list[str]]  # a cell's lines are kept apart
    columns: list[tuple[float, float]]  # the left and the right of each
    size_points: float


def text_of(words: Sequence[Word], is_page_right_to_left: bool) -> str:
    """The words of one line, in reading order."""
    return direction.reading_order(" ".join([word.text for word in words]), is_page_right_to_left)
