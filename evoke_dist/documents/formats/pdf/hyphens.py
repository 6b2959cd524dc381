"""Joins a word that is broken at a line's end. It keeps the hyphen if that is the word's own."""

import re
from collections.abc import Container, Iterable
from functools import cache, cached_property

from spellchecker import SpellChecker

_HYPHENS = "\\-\u2010\u00ad"
_BROKEN = re.compile(rf"(?<![\w{_HYPHENS}])([\w{_HYPHENS}]*\w)[{_HYPHENS}]\n(?=(\w[\w{_HYPHENS}]*))")
_WHOLE = re.compile(r"\w+(?:-\w+)*")
_CONJUNCTIONS = {"and", "or", "nor", "und", "oder", "bzw", "sowie", "och", "eller"}
_VISIBLE_SOFT_HYPHEN = re.compile(r"\u00ad(?=\d)|(?<=\d)\u00ad")  # some fonts give every hyphen this code
_ENDINGS = {"ing", "ings", "able", "less", "ness", "ion", "ions", "ally", "ant", "ate", "ism", "ity", "age", "ted"}


class Hyphens:
    """The document's own spelling decides first, and then a list of English words."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines

    @cached_property
    def _spellings(self) -> set[str]:
        return set(_WHOLE.findall("\n".join(self._lines).lower()))

    def mended(self, text: str) -> str:
        if "-\n" in text or "\u2010\n" in text or "\u00ad\n" in text:
            text = _BROKEN.sub(lambda match: match[1] + self._joint(match[1], match[2]), text)
        return _VISIBLE_SOFT_HYPHEN.sub("-", text).replace("\u00ad", "") if "\u00ad" in text else text

    def _joint(self, before: str, after: str) -> str:
        """What stands between the two parts."""
        head = before.rpartition("-")[2]
        tail = after.partition("-")[0]
        if not (head.isalpha() and tail.isalpha()):
            return "-"
        whole = (head + tail).lower()
        if f"{before}-{after}".lower() in self._spellings or f"{head}-{tail}".lower() in self._spellings:
            return "-"
        if whole in self._spellings:
            return ""
        if head.isupper() != tail.isupper() or (tail[0].isupper() and not tail.isupper()):
            return "-"
        if whole in _english():
            return ""
        if after in _CONJUNCTIONS:
            return "- "  # as in "pre- and post-war"
        is_compound = head != before or tail != after or head.isupper()
        return "-" if is_compound or _are_words(head.lower(), tail.lower()) else ""


def _are_words(head: str, tail: str) -> bool:
    return tail not in _ENDINGS and head in _english() and tail in _english()


@cache
def _english() -> Container[str]:
    return SpellChecker().word_frequency.dictionary
