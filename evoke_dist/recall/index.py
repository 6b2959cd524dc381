"""A session's summaries, searchable by meaning and by words."""

import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.recall.headings import Headings
from evoke_dist.recall.queries import CONTEXT_WEIGHT
from evoke_dist.recall.terms import terms

# BM25's k1 and b. Blocks are short and of like length, so holding a term counts for more than repeating it.
_SATURATION, _LENGTH_WEIGHT = 0.5, 0.3
_SLAB_ROWS = 256

Scores = NDArray[np.float32]


class _Term(NamedTuple):
    text: str
    rarity: float  # times its weight in the query
    counts: Scores  # for each row


class SummaryIndex:
    """Rows are only ever appended. A removed block keeps its row, but counts in no score or statistic."""

    def __init__(self, width: int) -> None:
        self._blocks: list[Summary | None] = []
        self._rows: dict[Summary, int] = {}
        self._width, self._embeddings = width, list[Scores]()  # each [_SLAB_ROWS, width]
        self._lengths = array("f")  # in terms
        self._priorities = array("f")  # 0 once removed
        self._messages = array("q")
        self.headings = Headings()
        self._postings: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))  # row, count, row, count...

    def add(self, blocks: list[Summary]) -> None:
        """Each block's embedding becomes a view of its row here, so that it is held once."""
        for block in blocks:
            row = self._rows[block] = len(self._blocks)
            self._blocks.append(block)
            if not row % _SLAB_ROWS:
                self._embeddings.append(np.zeros((_SLAB_ROWS, self._width), np.float32))
            self._embeddings[-1][row % _SLAB_ROWS] = block.embedding
            block.embedding = self._embeddings[-1][row % _SLAB_ROWS]
            counts = Counter(terms(block.text))
            self._lengths.append(counts.total())
            self._messages.append(block.message)
            self.headings.add(block)
            self._priorities.append(block.priority)
            for term, count in counts.items():
                self._postings[term].extend((row, count))

    def remove(self, blocks: Iterable[Summary]) -> None:
        for block in blocks:
            if (row := self._rows.pop(block, None)) is not None:
                self._blocks[row], self._priorities[row] = None, 0
                self.headings.remove(block.message)

    def holders(self, term: str, most: int) -> list[Summary]:
        """The blocks that hold a term, unless there are more than so many."""
        blocks = [self._blocks[row] for row in self._postings.get(term, array("i"))[::2]]
        return found if len(found := [block for block in blocks if block]) <= most else []

    def search(
        self,
        query: str,
        embedding: NDArray[np.floating],
        limit: int,
        context: str = "",
        only: Collection[int] | None = None,
        without: Collection[int] = (),
    ) -> list[Match]:
        """The best blocks first, by the sum of their z-scores for meaning and for words, times their priority.

        The words of `context` count for less than the query's. Holding some of each counts for more than holding all of
        either, which only answers the last question again, or this one about something else. `only` and `without` are
        message ids.
        """
        priorities = np.array(self._priorities)
        live = priorities > 0
        if only is not None:
            live &= np.isin(self._messages, list(only))
        if without:
            live &= ~np.isin(self._messages, list(without))
        if not live.any():
            return []
        wide = embedding.astype(np.float32)
        meaning = np.concatenate([np.einsum("rw,w->r", slab, wide) for slab in self._embeddings])[: len(live)]
        weights = dict.fromkeys(terms(context), CONTEXT_WEIGHT) | dict.fromkeys(terms(query), 1.0)
        asked = self._query_terms(weights, live)
        words = self._bm25([term for term in asked if weights[term.text] == 1], live)
        if borrowed := [term for term in asked if weights[term.text] < 1]:
            words = np.square(np.sqrt(words) + np.sqrt(self._bm25(borrowed, live)))
        meaning, words = _standardised(meaning[live]), _standardised(words)
        scores = meaning + words
        scores = np.where(scores > 0, scores * priorities[live], scores / priorities[live])
        rows, rarity = np.flatnonzero(live), sum(term.rarity for term in asked) or 1.0
        best = np.flatnonzero(scores >= np.partition(scores, -min(limit, len(scores)))[-min(limit, len(scores))])
        best = best[np.lexsort((-best, -scores[best]))[:limit]]  # of equals, the newest first
        holds = np.array([term.counts[rows[best]] > 0 for term in asked]).reshape(-1, len(best)).T.tolist()
        matches = []
        numbers = np.stack((scores[best], meaning[best], words[best]), axis=1).tolist()
        for row, (score, *parts), flags in zip(rows[best].tolist(), numbers, holds, strict=True):
            block, held = self._blocks[row], list(itertools.compress(asked, flags))
            assert block is not None
            coverage = sum(term.rarity for term in held) / rarity
            matches.append(Match(block, score, tuple(term.text for term in held), coverage, *parts))
        return matches

    def _query_terms(self, weights: dict[str, float], live: NDArray[np.bool_]) -> list[_Term]:
        """Those that any block holds, the rarest first."""
        found, blocks = [], int(live.sum())
        for text, weight in weights.items():
            if text in self._postings:
                rows, held = np.array(self._postings[text]).reshape(-1, 2).T
                counts = np.zeros(len(live), np.float32)
                counts[rows] = held
                if holders := int(live[rows].sum()):
                    found.append(_Term(text, weight * math.log((blocks + 1) / (holders + 0.5)), counts))
        return sorted(found, key=lambda term: -term.rarity / weights[term.text])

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
