"""Splits text into the terms that BM25 matches."""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, kana, Han and Hangul
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about an and are as at be been by can could did do does for from had has have he her his how i if in is it
        its many me much my of on or our s she should so that the their them there they this to us was we were what
        when where which who whom whose why will with would you your""",
    )
)


def terms(text: str) -> list[str]:
    """Returns lower-case stemmed words without stop words. Scripts without spaces give character bigrams."""
    found: list[str] = []
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
        word = match[0]
        if match[1]:
            found += (word[at : at + 2] for at in range(max(1, len(word) - 1)))
        elif word not in _STOP_WORDS:
            found.append(_SUFFIX.sub("", word))
    return found
