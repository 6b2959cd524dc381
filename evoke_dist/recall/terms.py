"""The words by which BM25 matches text."""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, kana, Han and Hangul
_WORD = re.compile(rf"([{_UNSPACED}]+)|[^\W_{_UNSPACED}]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")


def terms(text: str) -> list[str]:
    """Lower-case words without their commonest English endings; pairs of characters in scripts without spaces."""
    found: list[str] = []
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
        word = match[0]
        if match[1]:
            found += (word[at : at + 2] for at in range(max(1, len(word) - 1)))
        else:
            found.append(_SUFFIX.sub("", word))
    return found
