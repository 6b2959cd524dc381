"""Finds the sections of Markdown and of plain text, which includes transcripts, and messages with JSON in them."""

import itertools
import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from evoke_dist.documents.formats import records
from evoke_dist.documents.outline import Section

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_PLAIN_LEVEL = 7  # below all of Markdown's headings
_TITLE_LINE = re.compile(r"[^\W_].{0,70}[\w)]")
_SPEAKER = re.compile(r"(?:[\[(][^\n]{1,30}?[\])] ?)?[^\W\d_][\w .'-]{0,30}[:\uff1a] ?\S")
_MIN_UTTERANCES = 3
_JSON = re.compile(r'(?:\[\s*+)?\{\s*+"[^"\n]{1,80}"\s*+:')

_Heading = tuple[int, int, int, str]  # level, start, end, title


def sections(text: str, plain_titles: bool = True) -> list[Section]:
    """With `plain_titles`, a short line that stands alone is taken for a heading."""
    lines = text.split("\n")
    starts = [min(start, len(text)) for start in itertools.accumulate((len(line) + 1 for line in lines), initial=0)]
    tokens = _parser().parse(text.replace("\r", " ").replace("\xa0", " "))
    found, headings, table_start = list[Section](), list[_Heading](), None
    for token, following in itertools.pairwise(tokens):
        if not token.map:
            continue
        first, last = token.map
        start, end = starts[first], starts[last]
        is_paragraph = token.type == "paragraph_open" and not token.level
        if (is_paragraph or token.type == "fence") and (value := _JSON.search(text, start, end)):
            found += [Section(start, start, end, whole=True)] * (not is_paragraph)
            found += (each.shifted(value.start()) for each in records.json_sections(text[value.start() : end]))
        elif token.type == "heading_open" and not token.level:
            headings.append((int(token.tag[1]), start, end, following.content))
        elif token.type == "table_open":
            found.append(Section(table_start := start, starts[first + 2], end))
        elif token.type in ("list_item_open", "fence") or (token.type == "tr_open" and start != table_start):
            found.append(Section(start, start, end, whole=True))
        elif is_paragraph:
            spoken = [at for at in range(first, last) if _SPEAKER.match(lines[at])]
            is_title = bool(_TITLE_LINE.fullmatch(lines[first].strip())) and last < len(lines) - 1
            if len(spoken) >= _MIN_UTTERANCES:
                # A short line with a number, above a run of utterances, is taken for their date.
                if _TITLE_LINE.fullmatch(lines[first].strip()) and re.search(r"\d", lines[first]):
                    headings.append((_PLAIN_LEVEL, start, starts[first + 1], lines[first].strip()))
                    spoken = [at for at in spoken if at != first]
                for at, until in itertools.pairwise([*spoken, last]):
                    found.append(Section(starts[at], starts[at] + 1, starts[until], whole=True))
            elif plain_titles and is_title and last == first + 1:
                headings.append((_PLAIN_LEVEL, start, end, lines[first].strip()))
    if len(headings) > 1 and _is_title(headings[0], headings[1], text):
        headings[0] = (0, *headings[0][1:])
    return sorted([*_under(headings, len(text)), *found], key=lambda section: (section.start, -section.end))


def _is_title(first: _Heading, second: _Heading, text: str) -> bool:
    """Whether a plain first line names the whole text: another heading follows at once, or the next one is marked."""
    (level, start, end, _), (next_level, next_start, _, _) = first, second
    return level == _PLAIN_LEVEL and not start and (next_level < level or not text[end:next_start].strip())


def _under(headings: list[_Heading], text_end: int) -> Iterator[Section]:
    """A heading's section runs to the next heading of its own level or a higher one."""
    ends = [text_end] * (_PLAIN_LEVEL + 1)
    for level, start, header_end, title in reversed(headings):
        yield Section(start, header_end, ends[level], title)
        ends[level:] = [start] * len(ends[level:])


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # imported late, so that commands start faster

    return MarkdownIt("commonmark").enable("table").disable(["inline", "html_block", "code"])
