"""The names and numbers that a session has: of its files, sections, pages and definitions."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from evoke_dist.blocks.summary import Summary
from evoke_dist.context.messages import Message
from evoke_dist.context.standing import Standing
from evoke_dist.documents.outline import Section

IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")
WORD = re.compile(r"[^\W_]+")
MAX_TITLE_WORDS = 6
_NUMBERED = re.compile(r"(?:(?P<label>[^\W\d]+|§)\s*)?(?P<number>\d+(?:\.\d+)*)")
_LETTERED = re.compile(r"[^\W\d]{3,} (?:[A-Z]|[IVXL]{2,6})\b")  # such as "Exhibit B" or "Article IV"
_DEFINED = re.compile(r"(?:[\w$]+(?:\.|::))*~?([A-Za-z_$][\w$]*)")


class Unit(NamedTuple):
    """A part of a document that has a name or a number."""

    source: Message
    blocks: Sequence[Summary]
    header: Sequence[Summary] = ()  # the blocks of its heading or signature
    name: str = ""  # of a definition


class _Table:
    """Units by key. A document's entries can be removed in the time that it took to add them."""

    def __init__(self) -> None:
        self._units = defaultdict[str, dict[int, list[Unit]]](dict)  # by key, then by message id
        self._keys = defaultdict[int, set[str]](set)  # by message id

    def __contains__(self, key: str) -> bool:
        return key in self._units

    def __getitem__(self, key: str) -> list[Unit]:
        return [unit for units in self._units.get(key, {}).values() for unit in units]

    def add(self, key: str, unit: Unit) -> None:
        self._units[key].setdefault(unit.source.id, []).append(unit)
        self._keys[unit.source.id].add(key)

    def remove(self, source: Message) -> None:
        for key in self._keys.pop(source.id, ()):
            del self._units[key][source.id]
            if not self._units[key]:
                del self._units[key]


class Catalog:
    def __init__(self, standing: Standing) -> None:
        self.standing = standing
        self.files = _Table()  # by the last part of the name, in lower case
        self.stems = _Table()  # the same, without the suffix
        self.sections = _Table()  # by number, such as "3.1"
        self.titles = _Table()  # by `title_key`
        self.pages = _Table()  # by number
        self.definitions = _Table()  # by identifier
        self.uses = _Table()  # the passages of code that have an identifier
        self.members: dict[int, list[Unit]] = {}  # each document's definitions, in order

    def add(self, document: Message) -> None:
        if not document.blocks:
            return
        if name := document.name or document.file:
            file = base_name(name)
            self.files.add(file, Unit(document, document.blocks))
            self.stems.add(file.rpartition(".")[0] or file, Unit(document, document.blocks))
        for page, blocks in groupby(document.blocks, lambda block: block.place.page):
            if page is not None:
                self.pages.add(str(page), Unit(document, list(blocks)))
        is_code = any(_is_definition(section) for section in document.outline.sections)
        for title, unit in _titled_units(document):
            if is_code and (defined := _DEFINED.fullmatch(title)):
                unit = unit._replace(name=defined[1])
                self.definitions.add(unit.name, unit)
                self.members.setdefault(document.id, []).append(unit)
            else:
                self._add_heading(title, unit)
        if is_code:
            self._add_uses(document)

    def remove(self, message: Message) -> None:
        for table in (self.files, self.stems, self.sections, self.titles, self.pages, self.definitions, self.uses):
            table.remove(message)
        self.members.pop(message.id, None)
        self.standing.forget(message)

    def _add_heading(self, title: str, unit: Unit) -> None:
        if numbered := _NUMBERED.match(title):
            self.sections.add(numbered["number"], unit)
            if numbered["label"]:
                self.titles.add(title_key(numbered[0]), unit)
            title = title[numbered.end() :]
        elif lettered := _LETTERED.match(title):
            self.titles.add(title_key(lettered[0]), unit)
        if 0 < len(WORD.findall(title)) <= MAX_TITLE_WORDS:
            self.titles.add(title_key(title), unit)

    def _add_uses(self, code: Message) -> None:
        for _, blocks in groupby(code.blocks, lambda block: block.place.passage):
            passage = Unit(code, list(blocks))
            for identifier in set(IDENTIFIER.findall("".join(block.text for block in passage.blocks))):
                self.uses.add(identifier, passage)


def base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2].casefold()


def title_key(text: str) -> str:
    return " ".join(WORD.findall(text.casefold()))


def _is_definition(section: Section) -> bool:
    """Only a function has both a header, which is its signature, and the need to be whole."""
    return section.whole and section.header_end > section.start


def _titled_units(document: Message) -> Iterator[tuple[str, Unit]]:
    starts, ends = list[int](), list[int]()  # of each block's visible text
    offset = 0
    for block in document.blocks:
        starts.append(offset + len(block.text) - len(block.text.lstrip()))
        ends.append(offset + len(block.text.rstrip()))
        offset += len(block.text)

    def overlapping(start: int, end: int) -> list[Summary]:
        return document.blocks[bisect_right(ends, start) : bisect_left(starts, end)] if end > start else []

    sections = document.outline.sections
    for at, section in enumerate(sections):
        if section.title and (blocks := overlapping(section.start, section.end)):
            following = sections[at + 1] if at + 1 < len(sections) else None
            is_commented = following and not following.title and following.end == section.end
            headed = following if following and is_commented else section  # the signature follows the comments
            yield section.title, Unit(document, blocks, overlapping(headed.start, headed.header_end))
