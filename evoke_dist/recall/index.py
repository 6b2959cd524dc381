"""A session's summaries, searchable by meaning and by words."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.recall.terms import terms

# BM25's k1 and b. Blocks are short and of like length, so holding a term counts for more than repeating it.
_SATURATION, _LENGTH_WEIGHT = 0.5, 0.3

Scores = NDArray[np.float32]


class _Term(NamedTuple):
    text: str
    rarity: float
    counts: Scores  # for each row


class SummaryIndex:
    """Rows are only ever appended. A removed block keeps its row, but counts in no score or statistic."""

    def __init__(self, width: int) -> None:
        self._blocks: list[Summary | None] = []
        self._rows: dict[Summary, int] = {}
        self._embeddings = np.empty((0, width), np.float32)
        self._lengths = array("f")  # in terms
        self._priorities = array("f")  # 0 once removed
        self._postings: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))  # row, count, row, count...

    def add(self, blocks: list[Summary]) -> None:
        needed = len(self._blocks) + len(blocks)
        if needed > len(self._embeddings):
            self._embeddings = np.resize(self._embeddings, (needed + needed // 8, self._embeddings.shape[1]))
        for block in blocks:
            row = self._rows[block] = len(self._blocks)
            self._blocks.append(block)
            self._embeddings[row] = block.embedding
            counts = Counter(terms(block.text))
            self._lengths.append(counts.total())
            self._priorities.append(block.priority)
            for term, count in counts.items():
                self._postings[term].extend((row, count))

    def remove(self, blocks: Iterable[Summary]) -> None:
        for block in blocks:
            if (row := self._rows.pop(block, None)) is not None:
                self._blocks[row], self._priorities[row] = None, 0

    def search(self, query: str, embedding: NDArray[np.float16], limit: int) -> list[Match]:
        """The best blocks first, by the sum of their z-scores for meaning and for words, times their priority."""
        if not self._rows:
            return []
        priorities = np.array(self._priorities)
        live = priorities > 0
        meaning = np.einsum("rw,w->r", self._embeddings[: len(live)], embedding.astype(np.float32))
        asked = self._query_terms(query, live)
        scores = _standardised(meaning[live]) + _standardised(self._bm25(asked, live))
        scores = np.where(scores > 0, scores * priorities[live], scores / priorities[live])
        rows, rarity = np.flatnonzero(live), sum(term.rarity for term in asked) or 1.0
        matches = []
        for at in np.lexsort((-rows, -scores))[:limit]:  # of equals, the newest first
            block, held = self._blocks[rows[at]], [term for term in asked if term.counts[rows[at]]]
            assert block is not None
            coverage = sum(term.rarity for term in held) / rarity
            matches.append(Match(block, float(scores[at]), tuple(term.text for term in held), coverage))
        return matches

    def _query_terms(self, query: str, live: NDArray[np.bool_]) -> list[_Term]:
        """Those that any block holds, the rarest first."""
        found = []
        for text in dict.fromkeys(terms(query)):
            if text in self._postings:
                rows, held = np.array(self._postings[text]).reshape(-1, 2).T
                counts = np.zeros(len(live), np.float32)
                counts[rows] = held
                if holders := int(live[rows].sum()):
                    found.append(_Term(text, math.log((len(self._rows) + 1) / (holders + 0.5)), counts))
        return sorted(found, key=lambda term: -term.rarity)

    def _bm25(self, asked: list[_Term], live: NDArray[np.bool_]) -> Scores:
        lengths = np.array(self._lengths)
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / max(lengths[live].mean(), 1))
        scores = np.zeros(len(live), np.float32)
        for term in asked:
            scores += term.rarity * term.counts / (term.counts + damping)
        return scores[live]


def _standardised(scores: Scores) -> Scores:
    standardised: Scores = (scores - scores.mean()) / max(scores.std(), 1e-6)
    return standardised
