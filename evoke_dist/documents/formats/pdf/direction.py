"""Puts a line with Arabic or Hebrew in it into reading order. A PDF only says where each letter stands."""

import re
import unicodedata

_RIGHT = "\u0590-\u065f\u066d-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"  # without Arabic's digits
_LEFT_LETTER = rf"[^\W\d_{_RIGHT}]"

RIGHT_TO_LEFT = re.compile(f"[{_RIGHT}]")

_LEFT_TO_RIGHT = re.compile(_LEFT_LETTER)
_LETTER = re.compile(f"[{_RIGHT}]|{_LEFT_LETTER}")
_ARABIC = re.compile("[\u0620-\u064a\ufb50-\ufefc]")
_SHAPED = re.compile("[\ufb1d-\ufdff\ufe70-\ufefc]+")
_RIGHT_RUN = re.compile(rf"[{_RIGHT}](?:(?:(?!{_LEFT_LETTER}).)*[{_RIGHT}])?")
_LEFT_RUN = rf"\d*+{_LEFT_LETTER}(?:[^{_RIGHT}]*[^\W_{_RIGHT}])?"
# Unicode's algorithm keeps signs and hyphens with a number's digits, except after an Arabic letter.
_KEPT_IN_HEBREW = re.compile(rf"({_LEFT_RUN}|[#$\u00a3\u20aa\u20ac]?\d+(?:[-+.,:/]\d+)*[%\u00b0$\u20aa\u20ac]?)")
_KEPT_IN_ARABIC = re.compile(rf"({_LEFT_RUN}|\d+(?:[.,:/\u066b\u066c]\d+)*)")
_OPENING = re.compile(r"(?<!\S)[)\]}\u00bb](?=\w)")
_CLOSING = re.compile(r"(?<=\S)[(\[{\u00ab](?!\w)")
_MIRRORED = str.maketrans("()[]{}\u00ab\u00bb", ")(][}{\u00bb\u00ab")


def is_right_to_left(text: str) -> bool:
    """Whether most of its letters are."""
    if not RIGHT_TO_LEFT.search(text):
        return False
    return len(RIGHT_TO_LEFT.findall(text)) > len(_LEFT_TO_RIGHT.findall(text))


def reading_order(line: str, is_page_right_to_left: bool) -> str:
    """`line` has the characters from left to right. Its two ends and its page vote on which way it is read."""
    if not RIGHT_TO_LEFT.search(line):
        return line
    letters = _LETTER.findall(line)
    votes = is_page_right_to_left + sum(bool(RIGHT_TO_LEFT.match(letter)) for letter in (letters[0], letters[-1]))
    text = _from_the_right(line) if votes >= 2 else _RIGHT_RUN.sub(lambda run: _from_the_right(run[0]), line)
    return _SHAPED.sub(lambda shaped: unicodedata.normalize("NFKC", shaped[0]), text)


def _from_the_right(line: str) -> str:
    """Numbers and runs of Latin words keep their order. Producers disagree on brackets, so the spaces decide those."""
    parts = (_KEPT_IN_ARABIC if _ARABIC.search(line) else _KEPT_IN_HEBREW).split(line)
    parts[::2] = [part[::-1] for part in parts[::2]]
    text = "".join(reversed(parts))
    for misplaced in (_OPENING, _CLOSING):
        text = misplaced.sub(lambda bracket: bracket[0].translate(_MIRRORED), text)
    return text


def drawn_order(text: str) -> str:
    """From left to right, for text that is stored in reading order, as a field's value is."""
    return (
        _from_the_right(text) if is_right_to_left(text) else _RIGHT_RUN.sub(lambda run: _from_the_right(run[0]), text)
    )
