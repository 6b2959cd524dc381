"""A session's summaries, searchable by meaning and by words."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.recall.terms import terms

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's k1 and b

Scores = NDArray[np.float32]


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
        scores = _standardised(meaning[live]) + _standardised(self._bm25(query, live)[live])
        scores = np.where(scores > 0, scores * priorities[live], scores / priorities[live])
        rows = np.flatnonzero(live)
        best = np.lexsort((-rows, -scores))[:limit]  # of equals, the newest
        return [Match(block, float(scores[at])) for at in best if (block := self._blocks[rows[at]]) is not None]

    def _bm25(self, query: str, live: NDArray[np.bool_]) -> Scores:
        lengths = np.array(self._lengths)
        damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / max(lengths[live].mean(), 1))
        scores = np.zeros(len(live), np.float32)
        for term in dict.fromkeys(terms(query)):
            if term in self._postings:
                rows, counts = np.array(self._postings[term]).reshape(-1, 2).T
                holders = live[rows].sum()
                rarity = np.log(1 + (len(self._rows) - holders + 0.5) / (holders + 0.5))
                scores[rows] += rarity * counts * (_SATURATION + 1) / (counts + damping[rows])
        return scores


def _standardised(scores: Scores) -> Scores:
    standardised: Scores = (scores - scores.mean()) / max(scores.std(), 1e-6)
    return standardised
