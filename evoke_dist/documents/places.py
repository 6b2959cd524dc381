"""Works out each block's place from its message's outline, and groups the blocks into passages."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from evoke_dist.blocks.summary import Place, Summary
from evoke_dist.documents.outline import PAGE_BREAK, Outline, Section

_MAX_WHOLE_BLOCKS = 12  # a longer function or record is treated as running text under its header
_MAX_SENTENCE_BLOCKS = 4
_MAX_HEADERS = 6
_MAX_TITLE_CHARACTERS = 120
_LETTERS = re.compile(r"[^\W_](?:.*[^\W_])?", re.DOTALL)
_ENDS_SENTENCE = re.compile(r"""(?:[.!?\u0964\u061f\u3002\uff01\uff1f]["'\u201d\u2019)\]]*\s*|\n\s*\n\s*)\Z""")


def assign_places(blocks: Sequence[Summary], outline: Outline) -> None:
    """`blocks` are all of one message's, in order."""
    # Tokens carry white space and punctuation across a section's edge, so a block's extent is that of its letters.
    starts, ends, offset = [], [], 0
    for block in blocks:
        start, end = letters.span() if (letters := _LETTERS.search(block.text)) else (0, 0)
        starts.append(offset + start)
        ends.append(offset + end)
        offset += len(block.text)

    def overlapping(start: int, end: int) -> range:
        return range(bisect_right(ends, start), bisect_left(starts, end)) if end > start else range(0)

    enclosing = list(_enclosing(outline.sections, starts))
    wholes, headings = list[range | None](), list[bool]()
    for start, sections in zip(starts, enclosing, strict=True):
        spans = (overlapping(each.start, each.end) for each in sections if each.whole)
        wholes.append(next((span for span in spans if 0 < len(span) <= _MAX_WHOLE_BLOCKS), None))
        headings.append(not wholes[-1] and any(not each.whole and start < each.header_end for each in sections))
    lines, pages = _numbers(blocks, "\n", outline.first_line), _numbers(blocks, PAGE_BREAK, outline.first_page)
    first = 0
    for at, block in enumerate(blocks):
        after = at + 1
        if after < len(blocks) and (wholes[at], headings[at]) == (wholes[after], headings[after]):
            goes_on = after - first < _MAX_SENTENCE_BLOCKS and not _ENDS_SENTENCE.search(block.text)
            if wholes[at] or (goes_on and enclosing[at] == enclosing[after]):
                continue
        sections, passage = enclosing[first], range(blocks[first].id, block.id + 1)
        titles = tuple(each.title[:_MAX_TITLE_CHARACTERS] for each in sections if each.title)
        above = {row for each in sections for row in overlapping(each.start, each.header_end)[:3] if row < first}
        headers = tuple(blocks[row].id for row in sorted(above)[-_MAX_HEADERS:])
        for row in range(first, after):
            numbers = (pages[row][0], *lines[row])
            blocks[row].place = Place(titles, headers, passage, headings[row], bool(wholes[row]), *numbers)
        first = after


def _enclosing(sections: Sequence[Section], offsets: Sequence[int]) -> Iterator[tuple[Section, ...]]:
    """For each of the ascending offsets, the sections that contain it, the outermost first."""
    opened, taken = tuple[Section, ...](), 0
    for offset in offsets:
        first = taken
        while taken < len(sections) and sections[taken].start <= offset:
            taken += 1
        yield (opened := tuple(each for each in itertools.chain(opened, sections[first:taken]) if each.end > offset))


def _numbers(blocks: Sequence[Summary], separator: str, first: int | None) -> list[tuple[int | None, int | None]]:
    """The numbers of the lines, or pages, on which each block's visible text begins and ends."""
    if first is None:
        return [(None, None)] * len(blocks)
    found = list[tuple[int | None, int | None]]()
    for block in blocks:
        begins = first + block.text.count(separator, 0, len(block.text) - len(block.text.lstrip()))
        found.append((begins, begins + block.text.strip().count(separator)))
        first += block.text.count(separator)
    return found
