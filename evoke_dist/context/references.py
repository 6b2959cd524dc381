"""Finds what a request names, by matching its words and numbers against the session's catalog."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from evoke_dist.context.catalog import IDENTIFIER, MAX_TITLE_WORDS, WORD, Catalog, Unit
from evoke_dist.context.messages import Message

_END_CHARACTERS = 4000  # of a longer request, the two ends are read
_MAX_NAME_CHARACTERS = 100
_MAX_UNITS = 8  # a name that more parts have says too little
_NAME_END = re.compile(r"[A-Za-z0-9](?![A-Za-z0-9_-]|\.[A-Za-z0-9])")
_NUMBER = re.compile(r"(?<![0-9A-Za-z_.])\d+(?:\.\d+)*(?![0-9A-Za-z_])")
_RANGE = re.compile(r"(?<![\d.-])(\d{1,7})(?:\s*[-\u2013~]\s*L?|\s[^\W\d]{1,7}\s)(\d{1,7})(?![\d-]|\.\d)")
_LOOKS_LIKE_CODE = re.compile(r".*(_|[a-z][A-Z]|[A-Z]{2}[a-z]).*")
_MAX_PAGES = 50
_AROUND_LINES = 10  # on each side of a single line


class Named(NamedTuple):
    unit: Unit
    kind: str  # file, section, page, lines or definition
    is_certain: bool  # if not, the name may be there by chance, as a bare number or a common word may


def find_named(catalog: Catalog, text: str, only: Collection[int] | None) -> list[Named]:
    """A file that is named with a part of it only says where that part is."""
    if len(text) > 2 * _END_CHARACTERS:
        text = f"{text[:_END_CHARACTERS]}\n{text[-_END_CHARACTERS:]}"
    files, rest = _files(catalog, text)
    scope = {each.unit.source for each in files}
    ids = {source.id for source in scope} or only
    parts = [*_definitions(catalog, text, ids), *_titles(catalog, rest, ids), *_numbered(catalog, rest, ids)]
    parts += _lines(rest, scope)
    narrowed = {each.unit.source for each in parts if each.is_certain and each.kind != "definition"}
    files = [each._replace(is_certain=False) if each.unit.source in narrowed else each for each in files]
    return parts + files


def _files(catalog: Catalog, text: str) -> tuple[list[Named], str]:
    """Returns the files, and the text without their names, whose numbers are not those of sections."""
    found = list[Named]()
    folded = text.lower()
    rest = list(text if len(text) == len(folded) else folded)
    for last in _NAME_END.finditer(folded):
        end = last.end()
        for start in _name_starts(folded, end):
            name = folded[start:end].casefold()
            units = catalog.files[name] or catalog.stems[name]
            if units := _best_paths(units, folded[max(end - 4 * _MAX_NAME_CHARACTERS, 0) : end]):
                is_certain = name in catalog.files and not name.isalpha()
                is_number = _NUMBER.fullmatch(name)
                found += [] if is_number else (Named(unit, "file", is_certain) for unit in units)
                if not name.isalpha() and not is_number:
                    rest[start:end] = " " * (end - start)
                break
    return found, "".join(rest)


def _name_starts(text: str, end: int) -> Iterator[int]:
    """Where a name that ends here may begin, the longest first. Only one with a suffix may have spaces."""
    word = text[max(end - _MAX_NAME_CHARACTERS, 0) : end].split()[-1]
    earliest = max(end - _MAX_NAME_CHARACTERS, 0) if "." in word else end - len(word)
    for start in range(earliest, end):
        before = text[start - 1] if start else " "
        if not (before.isascii() and (before.isalnum() or before in "_-")):
            yield start


def _best_paths(units: list[Unit], typed: str) -> list[Unit]:
    """Of files with the same name, those whose folders were typed too."""

    def common_parts(unit: Unit) -> int:
        parts = (unit.source.name or unit.source.file or "").casefold().split("/")
        return sum(typed.endswith("/".join(parts[at:])) for at in range(len(parts)))

    most = max(map(common_parts, units), default=0)
    return _few([unit for unit in units if common_parts(unit) == most])


def _definitions(catalog: Catalog, text: str, scope: Collection[int] | None) -> Iterator[Named]:
    words = set(IDENTIFIER.findall(text))
    certain = dict[str, bool]()
    for word in IDENTIFIER.finditer(text):
        if word[0] in catalog.definitions:
            is_marked = text.startswith(("(", "`"), word.end()) or text.endswith((".", "::"), 0, word.start())
            certain[word[0]] = certain.get(word[0]) or is_marked or bool(_LOOKS_LIKE_CODE.fullmatch(word[0]))
    for name, is_certain in certain.items():
        units = catalog.definitions[name]
        in_named_class = [unit for unit in units if words.intersection(unit.blocks[-1].place.titles) - {name}]
        units = in_named_class or _within(units, scope) or units
        yield from (Named(unit, "definition", is_certain) for unit in _few(units))


def _titles(catalog: Catalog, text: str, scope: Collection[int] | None) -> Iterator[Named]:
    words = WORD.findall(text.casefold())
    lengths = range(1, MAX_TITLE_WORDS + 1)
    phrases = (" ".join(words[at : at + length]) for at in range(len(words)) for length in lengths)
    for phrase in dict.fromkeys(phrases):
        if phrase in catalog.titles:
            yield from (Named(unit, "section", False) for unit in _few(_within(catalog.titles[phrase], scope)))


def _numbered(catalog: Catalog, text: str, scope: Collection[int] | None) -> Iterator[Named]:
    """A number may be a section's or a page's. Both are shown, so no word for either need be understood."""
    numbers = dict.fromkeys(_NUMBER.findall(text))
    for first, last in _ranges(text):
        if last - first < _MAX_PAGES:
            numbers.update(dict.fromkeys(map(str, range(first, last + 1))))
    for number in numbers:
        is_certain = scope is not None
        for unit in _few(_within(catalog.pages[number], scope)):
            yield Named(unit, "page", is_certain)
        for unit in _few(_within(catalog.sections[number], scope)):
            yield Named(unit, "section", is_certain or "." in number)


def _lines(text: str, files: Collection[Message]) -> Iterator[Named]:
    ranges = list(_ranges(text))
    is_certain = bool(ranges)
    singles = (int(number) for number in _NUMBER.findall(text) if number.isdigit() and len(number) < 8)
    ranges = ranges or [(line - _AROUND_LINES, line + _AROUND_LINES) for line in singles]
    for file in sorted(files, key=lambda file: file.id):
        for first, last in ranges[:_MAX_UNITS]:
            blocks = [
                block
                for block in file.blocks
                if block.place.first_line and block.place.first_line <= last and (block.place.last_line or 0) >= first
            ]
            if blocks:
                yield Named(Unit(file, blocks), "lines", is_certain)


def _ranges(text: str) -> Iterator[tuple[int, int]]:
    """Two numbers with a dash or one short word between them."""
    for first, last in _RANGE.findall(text):
        if int(first) < int(last):
            yield int(first), int(last)


def _within(units: list[Unit], scope: Collection[int] | None) -> list[Unit]:
    return units if scope is None else [unit for unit in units if unit.source.id in scope]


def _few(units: list[Unit]) -> list[Unit]:
    return units if len(units) <= _MAX_UNITS else []
