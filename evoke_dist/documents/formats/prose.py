"""Finds the sections of Markdown and of plain text, which includes transcripts, and messages with JSON in them."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from evoke_dist.documents.formats import headings, records
from evoke_dist.documents.formats.clauses import find_clauses
from evoke_dist.documents.formats.headings import PLAIN_LEVEL, Heading
from evoke_dist.documents.outline import Section

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_BOXED_LINE = re.compile(r"^ *+\*(?:\*{8,}| (?:[^\n]* )?\*) *+$", re.MULTILINE)
_CENTRED = " " * 12  # such a line is no part of the list item above it
_COLUMN_GAP = "    "  # as in the line at the top of each page
_TITLE_LINE = re.compile(r"[^\W_].{0,70}[\w)]")
_SPEAKER = re.compile(r"(?:[\[(][^\n]{1,30}?[\])] ?)?[^\W\d_][\w .'-]{0,30}[:\uff1a] ?\S")
_MIN_UTTERANCES = 3
_JSON = re.compile(r'(?:\[\s*+)?\{\s*+"[^"\n]{1,80}"\s*+:')


def sections(text: str, plain_titles: bool = True) -> list[Section]:
    """With `plain_titles`, a short line that stands alone is taken for a heading."""
    plain = _BOXED_LINE.sub(_without_asterisks, text.replace("\r", " ").replace("\xa0", " "))
    lines = plain.split("\n")
    starts = [min(start, len(text)) for start in itertools.accumulate((len(line) + 1 for line in lines), initial=0)]
    found = list[Section]()
    titles = list[Heading]()
    running = [line.replace("**", "  ") for line in lines]  # the text in which clauses can begin
    levels = dict[int, int]()
    table_start = None
    tokens = _parser().parse(plain)
    for index, token in enumerate(tokens):
        if not token.map:
            continue
        first, last = token.map
        start, end = starts[first], starts[last]
        is_paragraph = token.type == "paragraph_open" and not token.level
        if token.type in ("fence", "table_open"):
            running[first:last] = ["."] * (last - first)
        if (is_paragraph or token.type == "fence") and (value := _JSON.search(text, start, end)):
            found += [Section(start, start, end, whole=True)] * (not is_paragraph)
            found += (each.shifted(value.start()) for each in records.json_sections(text[value.start() : end]))
        elif token.type == "heading_open" and not token.level:
            levels[first] = int(token.tag[1])
            title = tokens[index + 1].content
            titles.append(Heading((levels[first], 0), start, end, title))
            running[first:last] = [title.replace("**", ""), *lines[first + 1 : last]]
        elif token.type == "table_open":
            found.append(Section(table_start := start, starts[first + 2], end))
        elif token.type in ("list_item_open", "fence") or (token.type == "tr_open" and start != table_start):
            found.append(Section(start, start, end, whole=True))
        elif is_paragraph or (token.type == "paragraph_open" and lines[first].expandtabs().startswith(_CENTRED)):
            spoken = [at for at in range(first, last) if _SPEAKER.match(lines[at])]
            title = lines[first].strip()
            is_title = bool(_TITLE_LINE.fullmatch(title))
            if len(spoken) >= _MIN_UTTERANCES:
                # A short line with a number, above a run of utterances, is taken for their date.
                if is_title and re.search(r"\d", title):
                    titles.append(Heading((PLAIN_LEVEL, 0), start, starts[first + 1], title))
                    spoken = [at for at in spoken if at != first]
                for at, until in itertools.pairwise([*spoken, last]):
                    found.append(Section(starts[at], starts[at] + 1, starts[until], whole=True))
            elif plain_titles and is_title and first + 1 == last < len(lines) - 1 and _COLUMN_GAP not in title:
                titles.append(Heading((PLAIN_LEVEL, 0), start, end, title))
    headed = headings.sections(titles, find_clauses(running, levels), running, starts)
    return sorted([*headed, *_within(found, headed)], key=lambda section: (section.start, -section.end))


def _without_asterisks(line: re.Match[str]) -> str:
    return line[0].replace("*", " ")


def _within(found: Sequence[Section], headed: Sequence[Section]) -> Iterator[Section]:
    """Leaves out what is a clause or reaches across one's edge: Markdown takes `1.` for an item of a list."""
    starts = {section.start for section in headed}
    edges = sorted({edge for section in headed for edge in (section.start, section.end)})
    for section in found:
        if section.start not in starts and bisect_right(edges, section.start) >= bisect_left(edges, section.end):
            yield section


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # imported late, so that commands start faster

    return MarkdownIt("commonmark").enable("table").disable(["inline", "html_block", "code"])
