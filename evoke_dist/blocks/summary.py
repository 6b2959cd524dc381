"""The metadata of a block. It stays in the engine's memory, whichever tier holds the block's KV."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.keys import BlockKey, Tokens

SCRATCH = -1  # the id of a span that is computed for one request and never logged
MARK = -2  # the id of a span that says that text is left out; it is stored once for all sessions

_ATTENTION_DECAY = 0.7
_EXPECTATION_DECAY = 0.6
MAX_LINKS = 8


@dataclass(slots=True)
class Usage:
    """How the session's remembered turns have used a block."""

    attention: float = 0.0  # a running mean of the attention that it received; 1 is uniform attention
    uses: int = 0  # turns that recalled it
    last_turn: int = 0  # the last turn that attended to it, or the one at which it was added
    match: float = 0.0  # a decaying sum of its match scores, as of match_turn
    match_turn: int = 0
    links: tuple[int, ...] = ()  # the blocks last recalled together with it

    def attended(self, turn: int, share: float) -> None:
        self.attention = _ATTENTION_DECAY * self.attention + (1 - _ATTENTION_DECAY) * share
        self.last_turn = turn

    def recalled(self, others: list[int]) -> None:
        self.uses += 1
        self.links = tuple(dict.fromkeys((*others, *self.links)))[:MAX_LINKS]

    def matched(self, turn: int, score: float) -> None:
        self.match, self.match_turn = self.expectation(turn) + score, turn

    def expectation(self, turn: int) -> float:
        """The decayed match score: how close the last few turns came to recalling this block."""
        return self.match * _EXPECTATION_DECAY ** (turn - self.match_turn)


@dataclass(frozen=True, slots=True)
class Place:
    """Where a block stands in its message. Other blocks are named by their ids."""

    titles: tuple[str, ...] = ()  # of the sections that enclose it, the outermost first
    headers: tuple[int, ...] = ()  # the earlier blocks that hold those sections' headers
    passage: range = range(0)  # the blocks that it is searched and recalled with, itself included
    is_header: bool = False  # it only introduces other blocks, as a heading does
    is_whole: bool = False  # its passage is a function, row, record or utterance, not a piece of running text
    page: int | None = None
    first_line: int | None = None
    last_line: int | None = None


@dataclass(slots=True, eq=False)
class Summary:
    """A span of tokens and its metadata. Within a message, adjacent spans have consecutive ids."""

    id: int
    tokens: Tokens
    text: str = ""
    framing: bool = False  # True for the chat template's own tokens, which are never recalled
    message: int = SCRATCH
    role: str = "user"
    source: str | None = None
    priority: float = 1.0
    key: BlockKey | None = None  # the key of its most recently computed KV
    embedding: NDArray[np.floating] | None = None  # rounded to float16
    usage: Usage = field(default_factory=Usage)
    place: Place = Place()

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True)
class Match:
    block: Summary
    score: float  # in standard deviations above the session's mean
    terms: tuple[str, ...] = ()  # the query terms that the block contains, rarest first
    coverage: float = 0.0  # their IDF-weighted share of those of the query's terms that the session has
    meaning: float = 0.0  # the part of the score that embedding similarity gives, before priority is applied
    words: float = 0.0  # the part that BM25 gives, likewise
    nearby: float = 0.0  # what the good matches around it in its message add to its claim on spare room
    context_terms: tuple[str, ...] = ()  # those that it has of the other queries, such as the last exchange


def count_tokens(spans: Iterable[Summary]) -> int:
    return sum(map(len, spans))


def take_fitting(spans: Iterable[Summary], room_tokens: int) -> list[Summary]:
    """Returns the longest prefix of the spans that fits in `room_tokens`."""
    taken = []
    for span in spans:
        if (room_tokens := room_tokens - len(span)) < 0:
            break
        taken.append(span)
    return taken


def passage_of(block: Summary) -> int:
    """A number that is the same for all blocks of a passage."""
    return block.place.passage.start if block.place.passage else block.id


def passages_in(blocks: Iterable[Summary]) -> list[list[Summary]]:
    return [list(passage) for _, passage in groupby(blocks, passage_of)]


def repeats_wording(spans: Iterable[Summary], others: Iterable[Summary]) -> bool:
    """Whether at least half of the spans' pairs of adjacent tokens are also in the others."""
    own, known = ([pair for span in each for pair in pairwise(span.tokens.tolist())] for each in (spans, others))
    return 2 * sum(map(set(known).__contains__, own)) >= len(own) > 0


def look_alike(text: str, other: str) -> bool:
    """Whether both texts have the same four words in a row, or the same delimiters, as a table's rows do."""
    (own, marks), (known, other_marks) = (
        ({tuple(words[at : at + 4]) for at in range(len(words) - 3)}, re.findall(r"[^\w\s]|\t", each))
        for each in (text, other)
        for words in [re.findall(r"\w+", each.casefold())]
    )
    is_row = len(set(marks)) < len(marks) and not text.rstrip().endswith((".", "!", "?"))
    return not own.isdisjoint(known) or (is_row and marks == other_marks)


def text_of(spans: Iterable[Summary]) -> str:
    return "".join(span.text for span in spans)


def by_passage(matches: Iterable[Match]) -> list[list[Match]]:
    """The blocks of a passage follow each other in a ranking, and have the same score."""
    return [list(passage) for _, passage in groupby(matches, lambda match: passage_of(match.block))]


def adjacent_runs(spans: Iterable[Summary]) -> list[list[Summary]]:
    """Groups the spans, in the given order, into runs that are adjacent within one message."""
    runs: list[list[Summary]] = []
    for span in spans:
        if runs and (runs[-1][-1].message, runs[-1][-1].id + 1) == (span.message, span.id):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs
