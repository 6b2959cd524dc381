"""Nests a text's headings and numbered clauses. A number counts only where it continues a series of numbers."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from evoke_dist.documents.formats.clauses import ANNEX, DECIMAL, Clause
from evoke_dist.documents.outline import Section

PLAIN_LEVEL = 7  # below all of Markdown's headings

_DECIMAL_RANK = 100  # below the rank of every kind of division, such as chapters and articles
_INNERMOST = (PLAIN_LEVEL + 1, 0)
_MAX_SKIPPED_NUMBERS = 2
_MAX_OPEN_SERIES = 6
_MAX_LIST_ITEM_CHARACTERS = 80


@dataclass(slots=True)
class Heading:
    """Its section runs to the next heading whose level is the same or less, or else to `end`."""

    level: tuple[int, int]  # the level of its Markdown mark, and then its rank among numbered headings
    start: int
    header_end: int
    title: str
    clause: Clause | None = None
    end: int | None = None


@dataclass(slots=True)
class _Series:
    """Decimal clauses whose numbers follow one another."""

    clauses: list[Clause]
    outer: "_Series | None"  # the series that was under way when this one began
    latest: dict[int, Clause] = field(default_factory=dict)  # for each depth
    is_structured: bool = False  # it has a title or a second level, which a mere list has not
    is_interruption: bool = False  # the outer series went on after it

    def add(self, clause: Clause) -> None:
        previous = self.clauses[-1] if self.clauses else None
        has_body = previous and previous.title_lines and clause.line > previous.line + previous.title_lines + 1
        self.is_structured |= bool(has_body or clause.level or len(clause.number) > 1)
        self.clauses.append(clause)
        self.latest[len(clause.number)] = clause


def sections(
    unnumbered: list[Heading], clauses: Sequence[Clause], lines: Sequence[str], starts: Sequence[int]
) -> list[Section]:
    """`starts` has each line's offset, and then the text's length. A clause replaces a heading on its line."""
    groups = _divisions(clauses, starts)
    for series in _find_series(clauses):
        if _is_of_clauses(series, starts):
            groups.append(_decimal_headings(series.clauses, lines, starts))
    numbered = [heading for group in groups for heading in group]
    taken = {heading.start for heading in numbered}
    others = [heading for heading in unnumbered if heading.start not in taken]
    for group in groups:
        _keep_inside(group, others, lines, starts)
    headings = _with_titles_joined(sorted([*numbered, *others], key=lambda heading: heading.start), lines, starts)
    if len(headings) > 1 and _names_the_text(headings[0], headings[1], lines, starts):
        headings[0].level = (0, 0)
    return _nested(headings, starts[-1])


def _find_series(clauses: Sequence[Clause]) -> list[_Series]:
    """A list inside a clause begins a series of its own, which ends when the clauses go on."""
    found = list[_Series]()
    under_way = list[_Series]()
    is_new_division = False
    for clause in clauses:
        if clause.kind != DECIMAL:
            is_new_division = True
            continue
        fits = [(fit, at) for at, series in enumerate(under_way) if (fit := _fit(series, clause))]
        if fits:
            at = max(fits)[1]
            for inner in under_way[at + 1 :]:
                inner.is_interruption = True
            del under_way[at + 1 :]
        else:
            del under_way[0 if is_new_division else _MAX_OPEN_SERIES :]
            outer = next((series for series in reversed(under_way) if len(series.clauses) > 1), None)
            found.append(_Series([], outer))
            under_way.append(found[-1])
        under_way[-1].add(clause)
        is_new_division = False
    return found


def _fit(series: _Series, clause: Clause) -> tuple[int, int] | None:
    """How well the clause continues the series: first by its number, then by how it is set."""
    skipped = _skipped(series.clauses[-1].number, clause.number)
    if skipped is None or skipped > _MAX_SKIPPED_NUMBERS:
        return None
    peer = series.latest.get(len(clause.number), clause)
    if len(clause.number) == 1 and peer.level and not clause.title_lines:
        return None
    if len(clause.number) == 1 and peer.mark != clause.mark and not (peer.level and clause.level):
        return None
    likeness = (
        peer.level == clause.level,
        abs(peer.indent - clause.indent) < 2,
        bool(peer.title_lines) == bool(clause.title_lines),
        peer.follows_gap == clause.follows_gap,
    )
    return -skipped, sum(likeness)


def _skipped(last: tuple[int, ...], number: tuple[int, ...]) -> int | None:
    """How many numbers are missing between the two, or None if `number` does not come after `last`."""
    if number <= last:
        return None
    shared = next((at for at, pair in enumerate(zip(last, number, strict=False)) if pair[0] != pair[1]), len(last))
    before = (*last, 0)[shared]
    return max(number[shared] - before - 1, 0) + sum(max(each - 1, 0) for each in number[shared + 1 :])


def _is_of_clauses(series: _Series, starts: Sequence[int]) -> bool:
    first, last = series.clauses[0], series.clauses[-1]
    if series.is_interruption:
        return False
    if first is last:
        return len(first.number) > 1 and bool(first.title_lines) and first.follows_gap and first.number[-1] == 1
    if series.is_structured:
        return True
    if series.outer and series.outer.is_structured:
        return False
    item_characters = (starts[last.line] - starts[first.line]) / (len(series.clauses) - 1)
    return last.follows_gap or item_characters > _MAX_LIST_ITEM_CHARACTERS


def _divisions(clauses: Sequence[Clause], starts: Sequence[int]) -> list[list[Heading]]:
    """A list for each kind. Of two kinds, such as chapters and articles, the rarer encloses the other."""
    by_kind = defaultdict[str, list[Clause]](list)
    for clause in clauses:
        if clause.kind != DECIMAL:
            by_kind[clause.kind].append(clause)
    annexes = by_kind.pop(ANNEX, [])
    kinds = sorted((members for members in by_kind.values() if len(members) > 1), key=len)
    return [
        [_heading(clause, (clause.level or PLAIN_LEVEL, rank), starts) for clause in members]
        for rank, members in enumerate([annexes, *kinds])
    ]


def _decimal_headings(members: Sequence[Clause], lines: Sequence[str], starts: Sequence[int]) -> list[Heading]:
    levels = _levels(members)
    found = [_heading(clause, levels[len(clause.number)], starts) for clause in members]
    pairs = itertools.pairwise(members)
    if not members[-1].title_lines and all(_text_end(lines, one.line) >= other.line for one, other in pairs):
        found[-1].end = starts[_text_end(lines, members[-1].line)]  # what follows a list is not its last item's
    return found


def _levels(members: Sequence[Clause]) -> dict[int, tuple[int, int]]:
    """For each depth. The numbers decide what encloses what, even where the headings are marked unevenly."""
    levels = dict[int, tuple[int, int]]()
    marked = 0
    for depth in sorted({len(clause.number) for clause in members}):
        marked = max(marked, min(each.level or PLAIN_LEVEL for each in members if len(each.number) == depth))
        levels[depth] = (marked, _DECIMAL_RANK + depth)
    return levels


def _heading(clause: Clause, level: tuple[int, int], starts: Sequence[int]) -> Heading:
    start = starts[clause.line]
    header_end = starts[clause.line + clause.title_lines] if clause.title_lines else start + clause.header_columns
    return Heading(level, start, header_end, clause.title, clause)


def _text_end(lines: Sequence[str], first: int) -> int:
    """The line of the next paragraph that is not indented, a sub-clause such as `(a)`, or the rest of a sentence."""
    for at in range(first + 1, len(lines)):
        if not lines[at - 1].strip() and (lines[at][:1].isupper() or lines[at][:1].isdecimal()):
            return at
    return len(lines)


def _keep_inside(
    group: Sequence[Heading], others: Sequence[Heading], lines: Sequence[str], starts: Sequence[int]
) -> None:
    """Stops a heading without a number from ending a clause that goes on after it."""
    outermost = min((heading.level for heading in group), default=_INNERMOST)
    for earlier, following in itertools.pairwise(group):
        first = bisect_left(others, earlier.start, key=lambda heading: heading.start)
        last = bisect_left(others, following.start, key=lambda heading: heading.start)
        goes_on = following.level > outermost
        for heading in others[first:last]:
            if heading.level[0] < PLAIN_LEVEL:
                is_inside = goes_on and heading.level < outermost
            else:
                is_inside = goes_on or not _is_blank(lines, starts, heading.header_end, following.start)
            if is_inside:
                heading.level = _INNERMOST


def _with_titles_joined(headings: Sequence[Heading], lines: Sequence[str], starts: Sequence[int]) -> list[Heading]:
    """`Chapter 2` and the title below it are one heading."""
    joined = list(headings[:1])
    for above, heading in itertools.pairwise(headings):
        is_bare = above.clause and above.clause.is_bare
        if is_bare and not heading.clause and _is_blank(lines, starts, above.header_end, heading.start):
            above.title += f" {heading.title}"
            above.header_end = heading.header_end
        else:
            joined.append(heading)
    return joined


def _names_the_text(first: Heading, second: Heading, lines: Sequence[str], starts: Sequence[int]) -> bool:
    """Whether a plain first line names the whole text: another heading follows at once, or the next one is marked."""
    if first.start or first.clause or first.level[0] != PLAIN_LEVEL:
        return False
    return second.level[0] < PLAIN_LEVEL or _is_blank(lines, starts, first.header_end, second.start)


def _is_blank(lines: Sequence[str], starts: Sequence[int], start: int, end: int) -> bool:
    return not any(lines[at].strip() for at in range(bisect_left(starts, start), bisect_left(starts, end)))


def _nested(headings: Sequence[Heading], text_end: int) -> list[Section]:
    """A clause with neither a title line nor clauses inside it is one piece, like an item of a list."""
    found = list[Section]()
    later = list[Heading]()  # the headings that can end a section, the nearest last
    for heading in reversed(headings):
        next_start = later[-1].start if later else text_end
        while later and later[-1].level > heading.level:
            later.pop()
        end = later[-1].start if later else text_end
        if heading.end is not None and heading.end <= next_start:
            end = heading.end
        is_whole = bool(heading.clause and not heading.clause.title_lines) and end <= next_start
        found.append(Section(heading.start, min(heading.header_end, next_start), end, heading.title, is_whole))
        later.append(heading)
    return found[::-1]
