"""Describes where an answer's recalled text came from, in a few lines for the terminal."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from evoke_client.api.results import Recalled

_MAX_LINES = 6
_MAX_PLACES = 12
_MAX_LABEL_CHARACTERS = 80
_BIDI_CONTROLS = dict.fromkeys([*range(0x202A, 0x202F), *range(0x2066, 0x206A)])


def citation_lines(recalled: Sequence[Recalled]) -> list[str]:
    """A line for each section or, if those are too many, each source. It skips headers, filler and unnamed text."""
    by_section = defaultdict[tuple[str, str | None], list[Recalled]](list)
    by_source = defaultdict[str, list[Recalled]](list)
    for block in recalled:
        if block.name is not None and not block.is_header and not block.is_filler:
            by_section[block.name, block.section].append(block)
            by_source[block.name].append(block)
    if len(by_section) <= _MAX_LINES:
        cited = [(name, _label(section or ""), _numbers(blocks)) for (name, section), blocks in by_section.items()]
    else:
        cited = [(name, "", _numbers(blocks) or _sections(blocks)) for name, blocks in by_source.items()]
    lines = [f"  {_label(name)}{section and f': {section}'}{where and f' ({where})'}" for name, section, where in cited]
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES - 1 :] = [f"  and {len(lines) - _MAX_LINES + 1:,} more, which --json lists"]
    return ["Sources:", *lines] if lines else []


def _numbers(blocks: Sequence[Recalled]) -> str:
    pages = _ranges("page", ((block.page, block.page, 1) for block in blocks if block.page))
    spans = (
        (
            block.first_line,
            block.last_line or block.first_line,
            max(block.text[len(block.text.rstrip()) :].count("\n"), 1),
        )
        for block in blocks
        if block.first_line
    )
    return "; ".join(filter(None, (pages, _ranges("line", spans))))


def _ranges(unit: str, spans: Iterable[tuple[int, int, int]]) -> str:
    """A span is its first and last number, and how much later the text after it begins, past any blank lines."""
    merged, reach = list[tuple[int, int]](), 0
    for first, last, step in sorted(spans):
        if first <= reach:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
        reach = max(reach, last + step)
    if not merged:
        return ""
    written = [str(first) if first == last else f"{first}-{last}" for first, last in merged]
    return f"{unit}{'s' * (merged[0][0] != merged[-1][1])} {_some(written, ', ')}"


def _sections(blocks: Sequence[Recalled]) -> str:
    return _some(list(dict.fromkeys(_label(block.section) for block in blocks if block.section)), "; ")


def _some(places: Sequence[str], separator: str) -> str:
    return separator.join(places[:_MAX_PLACES]) + f" and {len(places) - _MAX_PLACES:,} more" * (
        len(places) > _MAX_PLACES
    )


def _label(text: str) -> str:
    """One line without control characters. Of a long path or chain of headings it keeps the end, which says most."""
    line = " ".join(text.translate(_BIDI_CONTROLS).split())
    line = "".join(character for character in line if unicodedata.category(character) != "Cc")
    return line if len(line) <= _MAX_LABEL_CHARACTERS else f"...{line[3 - _MAX_LABEL_CHARACTERS :]}"
