"""Cleans up the partial answers for `scope="all"`. A model often invents an answer when its chunk has none."""

import re

from evoke_dist.recall.terms import terms

_LISTING = re.compile(
    r"\b(list|enumerate|name|extract|find|give|show)\b.*\b(all|every|each)\b|^\W*(list|enumerate)\b", re.I
)
_MARKER = re.compile(r"^\s*(?:\d{1,3}[.)]|[-*\u2022])\s+")


def asks_for_a_list(question: str) -> bool:
    return bool(_LISTING.search(question))


def supported_lines(note: str, text: str, question: str) -> list[str]:
    """Keeps the lines of a partial answer that use a word of the text, and contain no number that the text lacks."""
    known, asked, lines = set(terms(text)), set(terms(question)), []
    for line in dict.fromkeys(_MARKER.sub("", line).strip() for line in note.splitlines()):
        own = set(terms(line)) - asked
        if own & known and not line.endswith(":") and not any(term.isdigit() for term in own - known):
            lines.append(line)
    return lines


def distinct(lines: list[str]) -> list[str]:
    """Removes duplicates, and lines whose words are all contained in another line."""
    words = [frozenset(terms(line)) for line in lines]
    first = dict(zip(words[::-1], lines[::-1], strict=True))
    return [first[each] for each in dict.fromkeys(words) if not any(each < other for other in first)]
