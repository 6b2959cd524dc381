"""Splits text into the terms that BM25 matches."""

import functools
import unicodedata

import regex
from Stemmer import Stemmer

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"([{_UNSPACED}]+)|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.VERSION1)
_CAMEL_HUMP = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")
# Snowball's stemmers, by the first word of a letter's Unicode name. A word's script is known, and its language is not.
_STEMMERS = {
    script: Stemmer(language, 0)
    for script, language in {
        "LATIN": "english",
        "CYRILLIC": "russian",
        "GREEK": "greek",
        "ARABIC": "arabic",
        "DEVANAGARI": "hindi",
        "TAMIL": "tamil",
        "ARMENIAN": "armenian",
    }.items()
}
_STOP_WORDS = frozenset(
    regex.findall(
        r"\w+",
        """a about an and are as at be been by can could did do does for from had has have he her his how i if in is it
        its many me much my of on or our s she should so that the their them there they this to us was we were what
        when where which who whom whose why will with would you your""",
    )
)
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")


def is_question(text: str) -> bool:
    return text.rstrip().endswith(_QUESTION_MARKS)


def terms(text: str) -> list[str]:
    """Returns lower-case stems without stop words. Scripts without spaces give character bigrams."""
    found: list[str] = []
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text)):
        word = match[0]
        found += (word[at : at + 2] for at in range(max(1, len(word) - 1))) if match[1] else _stems(word)
    return found


@functools.lru_cache(1 << 15)
def _stems(word: str) -> tuple[str, ...]:
    """A name in camel case also gives its parts."""
    stemmer = _STEMMERS.get(unicodedata.name(word[0], "").partition(" ")[0])
    words = [each.casefold() for each in dict.fromkeys((word, *_CAMEL_HUMP.split(word)))]
    return tuple(stemmer.stemWord(each) if stemmer else each for each in words if each not in _STOP_WORDS)
