"""Where to cut a text: into segments by its content alone, and segments into blocks at the best breaks."""

import re
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.keys import Tokens

BLOCK_TOKENS = 64
_LEAST_BLOCK_TOKENS = 16
_LEAST_STATEMENT_TOKENS = 6
_SEGMENT_RADIUS_TOKENS = 900
_LONGEST_SEGMENT_TOKENS = 4096

_INSIDE_CHARACTER, _INSIDE_WORD, _SENTENCE = 0, 1, 5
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


def break_strengths(text: str, offsets: NDArray[np.int64]) -> NDArray[np.int8]:
    """How good a cut before each token would be, given the tokens' [start, end) in the text."""
    starts, ends = offsets.T
    strengths = np.full(len(starts) + 1, _INSIDE_WORD, np.int8)
    for strength, pattern in enumerate(_BREAKS, _INSIDE_WORD + 1):
        places = np.fromiter((match.end() for match in pattern.finditer(text)), np.int64)
        strengths[np.searchsorted(ends, places) + (places <= ends[-1])] = strength
    strengths[1:-1][starts[1:] < ends[:-1]] = _INSIDE_CHARACTER
    return strengths[:-1]


def segment_cuts(tokens: Tokens, strengths: NDArray[np.int8]) -> list[int]:
    """0, the cuts, and the length. A cut is a place that outranks all near it, so an edit moves no distant one."""
    count, radius = len(tokens), _SEGMENT_RADIUS_TOKENS
    if count <= 2 * radius:
        return [0, count]
    mixed = np.zeros(count, np.uint64)
    for back in range(-8, 8):
        mixed = (mixed ^ np.roll(tokens, back).astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    ranks = (strengths.astype(np.uint64) << np.uint64(56)) | (mixed >> np.uint64(8))

    def best(start: int, end: int) -> int:
        return start + int(ranks[start:end].argmax())

    peaks = (best(start, start + radius) for start in range(0, count, radius))
    cuts = [0]
    for cut in (
        *(at for at in peaks if radius <= at <= count - radius and best(at - radius, at + radius) == at),
        count,
    ):
        while cut - cuts[-1] > _LONGEST_SEGMENT_TOKENS:
            cuts.append(best(cuts[-1] + radius, cuts[-1] + _LONGEST_SEGMENT_TOKENS - radius))
        cuts.append(cut)
    return cuts


def block_ranges(strengths: NDArray[np.int8], start: int, end: int) -> list[tuple[int, int]]:
    """Cuts [start, end) into blocks, each at the last of the strongest breaks within reach."""
    cuts = [start]
    while end - cuts[-1] > BLOCK_TOKENS:
        last = min(cuts[-1] + BLOCK_TOKENS, end - _LEAST_BLOCK_TOKENS // 2)
        cuts.append(last - int(strengths[last : cuts[-1] + _LEAST_BLOCK_TOKENS - 1 : -1].argmax()))
    return list(pairwise([*cuts, end])) if end > start else []


def with_question_apart(ranges: list[tuple[int, int]], strengths: NDArray[np.int8]) -> list[tuple[int, int]]:
    """Cuts the last sentence off. Recalled with what was said before it, an old question is taken for the new one."""
    start, end = ranges[-1]
    breaks = (
        start + _LEAST_STATEMENT_TOKENS + np.flatnonzero(strengths[start + _LEAST_STATEMENT_TOKENS : end] >= _SENTENCE)
    )
    return [*ranges[:-1], (start, int(breaks[-1])), (int(breaks[-1]), end)] if len(breaks) else ranges


def ends_block(length_tokens: int, last_piece: str) -> bool:
    """Whether a block that is being generated, and so cannot look ahead, should end here."""
    at_break = last_piece.endswith(("\n", ".", "!", "?", "\u3002"))
    return length_tokens >= BLOCK_TOKENS or (length_tokens >= BLOCK_TOKENS // 2 and at_break)
