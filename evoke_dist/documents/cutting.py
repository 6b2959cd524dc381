"""Splits a text into segments by content-defined chunking, and into blocks along its structure and natural breaks."""

import re
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.keys import Tokens
from evoke_dist.documents.outline import Outline

BLOCK_TOKENS = 64
_MIN_BLOCK_TOKENS = 16
_MIN_STATEMENT_TOKENS = 6
_SEGMENT_RADIUS_TOKENS = 900
_MAX_SEGMENT_TOKENS = 4096

_INSIDE_CHARACTER, _INSIDE_WORD, _SENTENCE, _SECTION = 0, 1, 5, 8
_SENTENCE_END = r"""[.!?]["'\u201d\u2019)\]]*"""
_BREAKS = [  # weakest first; a match ends where the cut goes
    re.compile(pattern)
    for pattern in (
        r"\S(?=\s)",
        r"[,;:](?=\s)|[\u3001\uff0c\uff1b]",
        r"\n(?=\s{0,80}[a-z])",  # probably a wrapped line
        rf"{_SENTENCE_END}(?=[ \t]+[^a-z\s])|[\u3002\uff01\uff1f]",
        rf"{_SENTENCE_END}[ \t\r]*\n|\n(?=[ \t]*[^a-z\s])",
        r"\n\s*\n",
    )
]
_VISIBLE = re.compile(r"\S")
_LETTER = re.compile(r"[^\W_]")


def break_strengths(text: str, offsets: NDArray[np.int64], outline: Outline) -> NDArray[np.int8]:
    """Scores the position before each token as a place to cut. `offsets` has each token's [start, end) in the text."""
    starts, ends = offsets.T
    strengths = np.full(len(starts) + 1, _INSIDE_WORD, np.int8)
    for strength, pattern in enumerate(_BREAKS, _INSIDE_WORD + 1):
        places = np.fromiter((match.end() for match in pattern.finditer(text)), np.int64)
        strengths[np.searchsorted(ends, places) + (places <= ends[-1])] = strength
    strengths[_section_cuts(text, ends, outline)] = _SECTION
    strengths[1:-1][starts[1:] < ends[:-1]] = _INSIDE_CHARACTER
    return strengths[:-1]


def _section_cuts(text: str, token_ends: NDArray[np.int64], outline: Outline) -> list[int]:
    """The tokens at which a section, or the text after a header or a section, begins.

    A header always gets blocks of its own. Elsewhere, a very short piece stays with the text after it.
    """
    edges = {edge: False for section in outline.sections for edge in (section.end, section.start)}
    for section in outline.sections:
        if not section.whole and section.header_end > section.start:
            edges |= {section.start: True, section.header_end: True}
    cuts, at_header = [0], False
    for place, following in pairwise([*sorted(edges), len(text)]):
        at_header |= edges[place]
        if _LETTER.search(text, place, following) and (visible := _VISIBLE.search(text, place)):
            at = int(np.searchsorted(token_ends, visible.start(), side="right"))
            if at - cuts[-1] >= (1 if at_header else _MIN_STATEMENT_TOKENS):
                cuts.append(at)
            at_header = False
    return cuts[1:]


def segment_cuts(tokens: Tokens, strengths: NDArray[np.int8], radius: int = _SEGMENT_RADIUS_TOKENS) -> list[int]:
    """Returns [0, *cuts, length]. Each cut has the highest rank in its radius, so an edit moves only nearby cuts."""
    count = len(tokens)
    longest = radius * _MAX_SEGMENT_TOKENS // _SEGMENT_RADIUS_TOKENS
    if count <= 2 * radius:
        return [0, count]
    hashes = np.zeros(count, np.uint64)
    for back in range(-8, 8):
        hashes = (hashes ^ np.roll(tokens, back).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    ranks = (strengths.astype(np.uint64) << np.uint64(56)) | (hashes >> np.uint64(8))

    def best(start: int, end: int) -> int:
        return start + int(ranks[start:end].argmax())

    peaks = (best(start, start + radius) for start in range(0, count, radius))
    chosen = [at for at in peaks if radius <= at <= count - radius and best(at - radius, at + radius) == at]
    cuts = [0]
    for cut in (*chosen, count):
        while cut - cuts[-1] > longest:
            cuts.append(best(cuts[-1] + radius, cuts[-1] + longest - radius))
        cuts.append(cut)
    return cuts


def block_ranges(strengths: NDArray[np.int8], start: int, end: int) -> list[tuple[int, int]]:
    """Splits [start, end) at every section, then into blocks. Each ends at the strongest break that fits."""
    cuts = [start]
    for edge in (*(start + 1 + np.flatnonzero(strengths[start + 1 : end] == _SECTION)).tolist(), end):
        while edge - cuts[-1] > BLOCK_TOKENS:
            last = min(cuts[-1] + BLOCK_TOKENS, edge - _MIN_BLOCK_TOKENS // 2)
            cuts.append(last - int(strengths[last : cuts[-1] + _MIN_BLOCK_TOKENS - 1 : -1].argmax()))
        cuts.append(edge)
    return list(pairwise(cuts)) if end > start else []


def split_off_question(ranges: list[tuple[int, int]], strengths: NDArray[np.int8]) -> list[tuple[int, int]]:
    """Gives a closing question its own block. If it were recalled, the model might answer it instead of a new one."""
    start, end = ranges[-1]
    earliest = start + _MIN_STATEMENT_TOKENS
    breaks = earliest + np.flatnonzero(strengths[earliest:end] >= _SENTENCE)
    return [*ranges[:-1], (start, int(breaks[-1])), (int(breaks[-1]), end)] if len(breaks) else ranges


def ends_block(length_tokens: int, last_piece: str) -> bool:
    """Whether a block of generated tokens should end here. Generation cannot look ahead for a better break."""
    at_break = last_piece.endswith(("\n", ".", "!", "?", "\u3002"))
    return length_tokens >= BLOCK_TOKENS or (length_tokens >= BLOCK_TOKENS // 2 and at_break)
