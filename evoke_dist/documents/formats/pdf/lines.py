"""Reads a page's lines and words from PDFium.

A call for each character is slow, so most lines are measured word by word. Only a line with loose accents, raised
digits or right-to-left text is put together from its characters' places.
"""

import ctypes
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

from evoke_dist.documents.formats.pdf.direction import RIGHT_TO_LEFT
from evoke_dist.documents.formats.pdf.page import Box, Line, Word

_LAST_HYPHEN = "\x02\ufffe"  # PDFium writes a line's last hyphen as one of these, and leaves out the line break
_RUN = re.compile(rf"[^\s{_LAST_HYPHEN}](?:[^\r\n{_LAST_HYPHEN}]*[^\s{_LAST_HYPHEN}])?(?: ?[{_LAST_HYPHEN}])?")
_WORD = re.compile(r"\S+")
_LAST_DIGIT = re.compile(r"\S\d(?=[^\d\s]*(?!\S))")
_LIGATURE_CODE = re.compile("[\x1b-\x1f]")
_EAST_ASIAN = re.compile("[\u3000-\u9fff\uac00-\ud7af]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CLEANED = str.maketrans(
    {
        **dict.fromkeys([*range(0x20), *range(0x200E, 0x2010), *range(0x202A, 0x202F), *range(0x2066, 0x206A), 0xFFFF]),
        **dict.fromkeys(map(ord, _LAST_HYPHEN), "-"),
        **{code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)},  # ligatures
    }
)
_ACCENTS = dict(
    zip(
        "`\u00b4\u02c6\u02dc\u00af\u02d8\u02d9\u00a8\u02da\u02dd\u02c7\u00b8\u02db",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_LOOSE_ACCENT = re.compile(f"[{''.join(_ACCENTS)}\u0300-\u036f]")
_ARABIC_LIGATURES = {
    unicodedata.normalize("NFKC", chr(code)) for code in (*range(0xFC00, 0xFDFA), *range(0xFEF5, 0xFEFD))
}
_DOTTED = str.maketrans("\u0131\u0237", "ij")

# As fractions of the font's size:
_SAME_LINE = 0.5
_RAISED = 0.2
_SPACE = 0.13
_TOUCHING = 0.05


class _Look(NamedTuple):
    """How a character is set."""

    size_points: float
    is_bold: bool
    quarter_turns: int
    at: int


@dataclass(slots=True)
class _Run:
    """What PDFium takes for a line."""

    start: int
    end: int
    baseline: float
    size_points: float
    is_bold: bool
    quarter_turns: int


@dataclass(slots=True)
class _Glyph:
    text: str  # from left to right
    box: Box
    origin: tuple[float, float]
    index: int

    @property
    def middle(self) -> float:
        return (self.box.left + self.box.right) / 2


def read_lines(text_page: Any) -> tuple[list[Line], int]:
    """Returns the lines in the order in which they are drawn, and the quarter turns of most of the text."""
    reader = _Reader(text_page)
    return reader.lines(), reader.quarter_turns


class _Reader:
    def __init__(self, text_page: Any) -> None:
        self._page = text_page.raw
        self._text = _LIGATURE_CODE.sub(self._unmapped, _characters(text_page))
        self._rectangle = raw.FS_RECTF()
        self._runs = [run for match in _RUN.finditer(self._text) for run in self._level_runs(*match.span())]
        lengths = Counter[int]()
        for run in self._runs:
            lengths[run.quarter_turns] += run.end - run.start
        self.quarter_turns = max(lengths, key=lengths.__getitem__, default=0)
        self._has_spaces = any(
            not self._is_generated(gap.start()) for gap in re.finditer(r"(?<=\S) (?=\S)", self._text)
        )

    def lines(self) -> list[Line]:
        found = list[Line]()
        for runs in self._rows():
            longest = max(runs, key=lambda run: run.end - run.start)
            line = Line([], longest.baseline, longest.size_points, all(run.is_bold for run in runs))
            line.is_running = longest.quarter_turns != self.quarter_turns
            if len(runs) > 1 or self._is_intricate(longest):
                words = self._words_from_glyphs(runs, line.size_points)
            else:
                words = self._words(longest)
            for word in words:
                word.text = _cleaned(word.text)
            line.words = _from_the_left([word for word in words if word.text], line.size_points)
            if line.words:
                found.append(line)
        return found

    def _level_runs(self, start: int, end: int) -> list[_Run]:
        """PDFium takes a column of short cells for vertical writing, as in Japanese, and joins them."""
        run = self._run(start, end)

        def drop(earlier: int, later: int) -> float:
            return self._origin(earlier, run.quarter_turns)[1] - self._origin(later, run.quarter_turns)[1]

        if drop(start, end - 1) < run.size_points or _EAST_ASIAN.search(self._text, start, end):
            return [run]
        shown = [at for at in range(start, end) if not self._text[at].isspace()]
        breaks = [(before, at) for before, at in pairwise(shown) if drop(before, at) >= run.size_points]
        starts = [start, *(at for _, at in breaks)]
        ends = [*(before + 1 for before, _ in breaks), end]
        return [self._run(*span) for span in zip(starts, ends, strict=True)]

    def _run(self, start: int, end: int) -> _Run:
        """Either end may be a footnote's mark or a large initial, so where they differ, its middle decides."""
        looks = [self._look(start), self._look(end - 1)]
        if looks[0].size_points != looks[1].size_points:
            middle = _WORD.search(self._text, (start + end) // 2, end)
            looks.append(self._look(middle.start() if middle else start))
        look = sorted(looks)[1]
        baseline = self._origin(look.at, look.quarter_turns)[1]
        is_bold = all(each.is_bold for each in looks)
        return _Run(start, end, baseline, look.size_points, is_bold, look.quarter_turns)

    def _look(self, at: int) -> _Look:
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(self._page, at, matrix)
        size_points = abs(raw.FPDFText_GetFontSize(self._page, at)) * math.hypot(matrix.c, matrix.d)
        quarter_turns = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4
        return _Look(round(size_points, 1), b"bold" in self._font_name(at).lower(), quarter_turns, at)

    def _font_name(self, at: int) -> bytes:
        name = ctypes.create_string_buffer(128)
        raw.FPDFText_GetFontInfo(self._page, at, name, len(name), None)
        return name.value

    def _unmapped(self, code: re.Match[str]) -> str:
        """TeX's bitmap fonts have no names, and do not say that these codes are ligatures."""
        return "\0" if self._font_name(code.start()) else chr(0xFB00 + ord(code[0]) - 0x1B)

    def _rows(self) -> list[list[_Run]]:
        """PDFium also ends a line at a power or an index."""
        rows = [[run] for run in self._runs[:1]]
        for before, run in pairwise(self._runs):
            distance = abs(run.baseline - rows[-1][0].baseline)
            is_level = distance < _SAME_LINE * max(run.size_points, rows[-1][0].size_points)
            if is_level and run.quarter_turns == before.quarter_turns:
                rows[-1].append(run)
            else:
                rows.append([run])
        return rows

    def _is_intricate(self, run: _Run) -> bool:
        if RIGHT_TO_LEFT.search(self._text, run.start, run.end) or _LOOSE_ACCENT.search(self._text, run.start, run.end):
            return True
        high = run.baseline + _RAISED * run.size_points
        digits = _LAST_DIGIT.finditer(self._text, run.start, run.end)
        return any(self._origin(digit.end() - 1, run.quarter_turns)[1] > high for digit in digits)

    def _words(self, run: _Run) -> list[Word]:
        words = list[Word]()
        for match in _WORD.finditer(self._text, run.start, run.end):
            start, end = match.span()
            first = self._box(start, run.quarter_turns)
            last = self._box(end - 1, run.quarter_turns) if end - start > 1 else first
            is_placed = self._has_spaces and start > run.start and self._is_generated(start - 1)
            words.append(Word(match[0], first.left, last.right, (first.bottom + first.top) / 2, is_placed))
        return words

    def _words_from_glyphs(self, runs: Sequence[_Run], size_points: float) -> list[Word]:
        glyphs = [glyph for run in runs for glyph in self._glyphs(run)]
        glyphs = _with_accents_joined(glyphs)
        is_mixed = any(RIGHT_TO_LEFT.search(glyph.text) for glyph in glyphs)
        if is_mixed:
            glyphs.sort(key=lambda glyph: glyph.middle)
        words = list[Word]()
        before = None
        for glyph in glyphs:
            if glyph.text.isspace():
                before = None
                continue
            left, bottom, right, top = glyph.box
            if before and -2 * size_points < left - words[-1].right < _SPACE * size_points:
                is_power = not is_mixed and self._is_raised(glyph, before)
                words[-1].text += f"^{glyph.text}" if is_power else glyph.text
                words[-1].right = max(words[-1].right, right)
            else:
                is_placed = self._has_spaces and before is not None and not is_mixed
                words.append(Word(glyph.text, left, right, (bottom + top) / 2, is_placed))
            before = glyph
        return words

    def _glyphs(self, run: _Run) -> Iterator[_Glyph]:
        """A ligature's letters have one origin. The spaces that PDFium has guessed have no width, and are left out."""
        parts = list[_Glyph]()
        for at in range(run.start, run.end):
            part = _Glyph(self._text[at], self._box(at, run.quarter_turns), self._origin(at, run.quarter_turns), at)
            if part.text.isspace() and part.box.left == part.box.right:
                continue
            if parts and not _is_same_glyph(parts[0], part):
                yield _one_glyph(parts)
                parts = []
            parts.append(part)
        if parts:
            yield _one_glyph(parts)

    def _is_raised(self, glyph: _Glyph, before: _Glyph) -> bool:
        if not (glyph.text.isdecimal() or glyph.text in "-\u2212"):
            return False
        size_points = self._look(before.index).size_points
        rise = glyph.origin[1] - before.origin[1]
        return rise > _RAISED * size_points and self._look(glyph.index).size_points < size_points

    def _box(self, at: int, quarter_turns: int) -> Box:
        found = self._rectangle
        raw.FPDFText_GetLooseCharBox(self._page, at, found)
        box = Box(found.left, found.bottom, found.right, found.top)
        return box.upright(quarter_turns) if quarter_turns else box

    def _origin(self, at: int, quarter_turns: int) -> tuple[float, float]:
        x = ctypes.c_double()
        y = ctypes.c_double()
        raw.FPDFText_GetCharOrigin(self._page, at, x, y)
        return Box(x.value, y.value, x.value, y.value).upright(quarter_turns)[:2]

    def _is_generated(self, at: int) -> bool:
        return bool(raw.FPDFText_IsGenerated(self._page, at))


def _characters(text_page: Any) -> str:
    """One character for each of PDFium's indices. Its own text leaves some out."""
    count = text_page.count_chars()
    text: str = text_page.get_text_range(errors="surrogatepass")
    if len(text) == count:
        return text
    return "".join(chr(min(raw.FPDFText_GetUnicode(text_page.raw, at), 0x10FFFF)) for at in range(count))


def _cleaned(word: str) -> str:
    if word.isascii() and word.isprintable():
        return word
    if _SURROGATE.search(word):
        word = word.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return word.translate(_CLEANED)


def _from_the_left(words: list[Word], size_points: float) -> list[Word]:
    """A letter in another font may be drawn after the rest of its line."""
    if all(before.left <= word.left for before, word in pairwise(words)):
        return words
    ordered = list[Word]()
    for word in sorted(words, key=lambda each: each.left):
        if ordered and abs(word.left - ordered[-1].right) < _TOUCHING * size_points:
            ordered[-1].text += word.text
            ordered[-1].right = word.right
        else:
            ordered.append(word)
    return ordered


def _is_mark(text: str) -> bool:
    return all(unicodedata.category(character) == "Mn" for character in text)


def _is_of_word(text: str) -> bool:
    return (text[0].isalpha() or _is_mark(text[0])) and text not in _ACCENTS


def _is_same_glyph(first: _Glyph, part: _Glyph) -> bool:
    """An accent that takes no room has the origin of the letter after it."""
    if part.origin != first.origin or _LOOSE_ACCENT.match(first.text):
        return False
    return _is_of_word(first.text) and _is_of_word(part.text)


def _one_glyph(parts: Sequence[_Glyph]) -> _Glyph:
    """Where a glyph stands for a text of its own, PDFium divides its ink, not its whole width, among the characters."""
    first = parts[0]
    letters = sorted((part for part in parts if not _is_mark(part.text)), key=lambda part: part.middle)
    if len(parts) == 1 and not letters:
        return first
    text = "".join(part.text for part in letters)
    if text in _ARABIC_LIGATURES and text[::-1] not in _ARABIC_LIGATURES:  # PDFium spells these in reading order
        text = text[::-1]
    marks = "".join(part.text for part in parts if _is_mark(part.text))
    left = min(first.origin[0], *(part.box.left for part in parts))
    box = first.box._replace(left=left, right=max(part.box.right for part in parts))
    return _Glyph(_marked(text, marks) if marks else text, box, first.origin, first.index)


def _marked(letters: str, marks: str) -> str:
    if RIGHT_TO_LEFT.search(letters):
        return marks + letters
    return unicodedata.normalize("NFC", letters.translate(_DOTTED) + marks)


def _with_accents_joined(glyphs: Sequence[_Glyph]) -> list[_Glyph]:
    """An accent belongs to the letter that it stands over or under. One that has room of its own, as in code, stays."""
    letters = [glyph for glyph in glyphs if _is_of_word(glyph.text) and not _is_mark(glyph.text)]
    kept = list[_Glyph]()
    for glyph in glyphs:
        if letters and (glyph.text in _ACCENTS or _is_mark(glyph.text)):
            letter = min(letters, key=lambda each: max(each.box.left - glyph.middle, glyph.middle - each.box.right))
            if _is_mark(glyph.text) or letter.box.left < glyph.middle < letter.box.right:
                letter.text = _marked(letter.text, _ACCENTS.get(glyph.text, glyph.text))
                continue
        kept.append(glyph)
    return kept
