"""Cuts documents into the chunks that the rival pipeline retrieves, each under its title, heading or date."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from evoke_dist.bench.quality.qa_data import without_space

CHUNK_CHARACTERS = 600
_MIN_CHARACTERS = 200  # no chunk is cut shorter than this for the sake of a better break
_TITLE = re.compile(r"\s*([^\n]{0,200}[^\s.!?\"'\u3002])\n\n")  # a first line that stands alone and is no sentence
_HEADING = r"#{1,6} +\S.*"
_DATE = r"(?i:date): +\S.*"
# From best to worst: the end of a paragraph, of a line that ends a sentence, of a sentence, and of a word.
_BREAKS = [re.compile(each) for each in (r"\n\s*\n", r"[.!?]\W?\n", r"[.!?]\W?\s|[\u3002\uff01\uff1f]", r"\s")]


@dataclass(frozen=True)
class Chunk:
    heading: str
    text: str

    @property
    def shown(self) -> str:
        return f"{self.heading}\n{self.text}"


def cut(documents: Mapping[str, str]) -> list[Chunk]:
    sections = (section for name, text in documents.items() for section in _sections(name, text))
    return [Chunk(heading, piece) for heading, body in sections for piece in _pieces(body)]


def holding(quotes: Sequence[str], chunks: Sequence[Chunk]) -> list[Chunk]:
    """The chunks that hold the first occurrence of each quotation, in the order of the documents."""
    texts, chosen = [without_space(chunk.text) for chunk in chunks], set[int]()
    whole, bounds = "".join(texts), list(itertools.pairwise(itertools.accumulate(map(len, texts), initial=0)))
    for quote in map(without_space, quotes):
        if (at := whole.find(quote)) >= 0:
            chosen.update(number for number, (start, end) in enumerate(bounds) if start < at + len(quote) and at < end)
        else:  # it begins in a heading
            chosen.update([number for number, each in enumerate(chunks) if quote in without_space(each.shown)][:1])
    return [chunks[number] for number in sorted(chosen)]


def _sections(name: str, text: str) -> Iterator[tuple[str, str]]:
    # A single date below the first line is the document's own, and does not begin a day of a conversation.
    has_days = re.match(_DATE, text) or len(re.findall(f"^{_DATE}", text, re.MULTILINE)) > 1
    first, *rest = re.split(f"^({_HEADING}|{_DATE})" if has_days else f"^({_HEADING})", text, flags=re.MULTILINE)
    title = _TITLE.match(first)
    yield title[1] if title else re.sub("[_-]", " ", PurePath(name).stem), first
    yield from zip(rest[::2], rest[1::2], strict=True)


def _pieces(text: str) -> Iterator[str]:
    text = text.strip()
    while len(text) > CHUNK_CHARACTERS:
        ends = ([found.end() for found in each.finditer(text, _MIN_CHARACTERS, CHUNK_CHARACTERS)] for each in _BREAKS)
        end = next(filter(None, ends), [CHUNK_CHARACTERS])[-1]
        yield text[:end].rstrip()
        text = text[end:].lstrip()
    if text:
        yield text
