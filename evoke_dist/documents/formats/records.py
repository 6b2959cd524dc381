"""Finds the records of JSON and of JSON lines, and titles each with its key path.

The text is scanned, not parsed, because a parser gives no offsets and stops at the first comment or mistake.
"""

import contextlib
import json
import re
from dataclasses import dataclass

from evoke_client.api import limits
from evoke_dist.documents.outline import Section

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[\[\]{},]|[^\s"\[\]{},:]+')
_LINE = re.compile(r"\S[^\n]*")
_TWO_OBJECTS = re.compile(r"\s*+\{[^\n]*+(?:(?<=\})|(?<=\}\r))\s*+\{")
_MAX_RECORD_CHARACTERS = 800  # besides white space; a longer value is divided into its members
_MAX_HEADER_CHARACTERS = 160
_MAX_PATH_CHARACTERS = 120


@dataclass(slots=True)
class _Container:
    """An object or an array that is still open."""

    start: int  # of its key, if it has one
    header_end: int
    path: str
    is_object: bool
    is_element: bool  # of an array
    first_section: int
    characters_before: int
    members: int = 0
    containers: int = 0  # among its members
    key: re.Match[str] | None = None  # of the member that is being read


def json_sections(text: str) -> list[Section]:
    """A file whose first line is a whole object, with another below it, is read as JSON lines."""
    return json_lines_sections(text) if _TWO_OBJECTS.match(text) else _scan(text, 0, len(text))


def json_lines_sections(text: str) -> list[Section]:
    """Each line is scanned by itself, so that a damaged one does not affect the next."""
    found = list[Section]()
    for line in _LINE.finditer(text):
        inner = _scan(text, *line.span()) if len(line[0]) > _MAX_RECORD_CHARACTERS else []
        header_end = inner[0].end if inner and inner[0].end - line.start() <= _MAX_HEADER_CHARACTERS else line.start()
        found += [Section(line.start(), header_end, line.end(), whole=True), *inner]
    return found


def _scan(text: str, start: int, end: int) -> list[Section]:
    """The sections inside the outermost value."""
    found, opened, characters, too_deep = list[Section](), list[_Container](), 0, 0
    for token in _TOKEN.finditer(text, start, end):
        word, parent = token[0], opened[-1] if opened else None
        characters += len(word)
        if too_deep or (word in "[{" and len(opened) == limits.JSON_DEPTH):
            too_deep += (word in "[{") - (word in "]}")
        elif parent is None:
            if word in "[{":
                opened.append(_Container(token.start(), token.start(), "", word == "{", False, len(found), characters))
        elif word in "]}":
            if len(opened) > 1:
                _close(opened[-1], token.end(), characters, found)
            opened.pop()
        elif word == ",":
            parent.key = None
        elif word.startswith(("//", "/*")):
            continue
        elif parent.is_object and parent.key is None and word not in "[{":
            parent.key = token
        else:
            first = (parent.key or token).start()
            if word in "[{":
                header_end, is_element = token.end() if parent.key else first, not parent.is_object
                opened.append(
                    _Container(first, header_end, _path(parent), word == "{", is_element, len(found), characters)
                )
                parent.containers += 1
            elif parent.is_object or word.startswith('"'):
                found.append(Section(first, first, token.end(), _path(parent), whole=True))
                # An element has no key to name it, but its first member usually does.
                is_short = token.end() - parent.start <= _MAX_HEADER_CHARACTERS
                if parent.is_element and parent.is_object and not parent.members and is_short:
                    parent.header_end = token.end()
            parent.members, parent.key = parent.members + 1, None
    return found


def _close(value: _Container, end: int, characters: int, found: list[Section]) -> None:
    """A short value is one record, unless it only groups other objects and arrays."""
    is_short = characters - value.characters_before <= _MAX_RECORD_CHARACTERS
    if is_short and (value.is_element or value.containers < max(value.members, 1)):
        found[value.first_section :] = [Section(value.start, value.start, end, value.path, whole=True)]
    else:
        found.append(Section(value.start, value.header_end, end, whole=value.is_element))


def _path(parent: _Container) -> str:
    """The path of the member that is being read. Of a long path it has the end."""
    if parent.key is None:
        return f"{parent.path}[{parent.members}]"[-_MAX_PATH_CHARACTERS:]
    key = parent.key[0].strip('"')
    if "\\" in key:
        with contextlib.suppress(ValueError):
            key = json.loads(f'"{key}"').encode(errors="replace").decode()
    return (f"{parent.path}.{key}" if parent.path else key)[-_MAX_PATH_CHARACTERS:]
