"""A hybrid search index over a session's blocks: embedding similarity plus BM25."""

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

# Blocks are short and similar in length, so containing a term matters more than repeating it.
_BM25_K1, _BM25_B = 0.5, 0.3
_SLAB_ROWS = 256

Scores = NDArray[np.float32]


class _Term(NamedTuple):
    text: str
    idf: float  # IDF, times the term's weight in the query
    counts: Scores  # the term's frequency in each row


class SummaryIndex:
    """Append-only. A removed block keeps its row, but is excluded from all scores and statistics."""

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
        """Indexes the blocks. Each block's embedding becomes a view of its row in the index, to save memory."""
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

    def blocks_with(self, term: str, most: int) -> list[Summary]:
        """Returns the blocks that contain the term, or nothing if more than `most` blocks contain it."""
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
        """Ranks blocks by the sum of their z-scores for embedding similarity and BM25, times their priority.

        `context` is earlier conversation, and its words weigh less than the query's. A block that matches some words of
        both outranks a block that matches all words of just one. `only` and `without` filter by message id.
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
        query_terms = self._query_terms(weights, live)
        words = self._bm25([term for term in query_terms if weights[term.text] == 1], live)
        if context_terms := [term for term in query_terms if weights[term.text] < 1]:
            words = np.square(np.sqrt(words) + np.sqrt(self._bm25(context_terms, live)))
        meaning, words = _z_scores(meaning[live]), _z_scores(words)
        scores = meaning + words
        scores = np.where(scores > 0, scores * priorities[live], scores / priorities[live])
        rows, idf = np.flatnonzero(live), sum(term.idf for term in query_terms) or 1.0
        best = np.flatnonzero(scores >= np.partition(scores, -min(limit, len(scores)))[-min(limit, len(scores))])
        best = best[np.lexsort((-best, -scores[best]))[:limit]]  # on a tie, the newest first
        holds = np.array([term.counts[rows[best]] > 0 for term in query_terms]).reshape(-1, len(best)).T.tolist()
        matches = []
        numbers = np.stack((scores[best], meaning[best], words[best]), axis=1).tolist()
        for row, (score, *parts), flags in zip(rows[best].tolist(), numbers, holds, strict=True):
            block, held = self._blocks[row], list(itertools.compress(query_terms, flags))
            assert block is not None
            coverage = sum(term.idf for term in held) / idf
            matches.append(Match(block, score, tuple(term.text for term in held), coverage, *parts))
        return matches

    def _query_terms(self, weights: dict[str, float], live: NDArray[np.bool_]) -> list[_Term]:
        """Returns the query's terms that occur in some live block, rarest first."""
        found, blocks = [], int(live.sum())
        for text, weight in weights.items():
            if text in self._postings:
                rows, held = np.array(self._postings[text]).reshape(-1, 2).T
                counts = np.zeros(len(live), np.float32)
                counts[rows] = held
                if holders := int(live[rows].sum()):
                    found.append(_Term(text, weight * math.log((blocks + 1) / (holders + 0.5)), counts))
        return sorted(found, key=lambda term: -term.idf / weights[term.text])

    def _bm25(self, query_terms: list[_Term], live: NDArray[np.bool_]) -> Scores:
        lengths = np.array(self._lengths)
        damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / max(lengths[live].mean(), 1))
        scores = np.zeros(len(live), np.float32)
        for term in query_terms:
            scores += term.idf * term.counts / (term.counts + damping)
        return scores[live]


def _z_scores(scores: Scores) -> Scores:
    return np.asarray((scores - scores.mean()) / max(scores.std(), 1e-6))
