"""A hybrid search index over a session's passages: embedding similarity plus BM25.

A passage is a run of blocks that is understood only as a whole: a sentence, a function, a row or an utterance.
"""

import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary, passages_in, text_of
from evoke_dist.recall.queries import CONTEXT_WEIGHT
from evoke_dist.recall.terms import terms

# Passages are short and similar in length, so containing a term matters more than repeating it.
_BM25_K1, _BM25_B = 0.5, 0.3
_MEANING_WEIGHT = 0.7  # of the cosine, beside the share of the query's words
_NEIGHBOUR_WEIGHT = 0.55  # what a word counts for in the passages next to its own
_MAX_PLACE_TERMS = 48
_MAX_SORTED = 4096
_SLAB_ROWS = 256

Scores = NDArray[np.float32]


class _Term(NamedTuple):
    text: str
    weight: float  # in the query
    idf: float
    counts: Scores  # the term's frequency in each passage


class SummaryIndex:
    """A removed passage is excluded from all scores and statistics. Its row is freed once most rows are like it."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._clear()

    def _clear(self) -> None:
        self._embeddings, self._embedded = list[Scores](), 0  # slabs with a row for each block
        self._rows: dict[Summary, int] = {}
        # The rest have a row for each passage.
        self._passages: list[list[Summary]] = []
        self._first_embeddings = array("q")
        self._lengths = array("f")  # in terms
        self._priorities = array("f")  # 0 if it cannot be found
        self._continues = array("b")  # whether it goes on from the passage before it, under the same headers
        self._messages, self._hashes = array("q"), array("q")
        self._postings: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))  # row, count, row, count...

    def add(self, blocks: list[Summary]) -> None:
        """Indexes the blocks. Each block's embedding becomes a view of its row in the index, to save memory.

        A header is not found by itself. Its words, and the source's name, count as words of the passages under it.
        """
        headers = {id for block in blocks for id in block.place.headers}
        texts = {block.id: block.text for block in blocks if block.id in headers}
        previous, place_terms = None, list[str]()
        for passage in passages_in(blocks):
            first, row, text = passage[0], len(self._passages), text_of(passage)
            place = first.place
            continues = previous == (previous := (first.message, place.titles, place.headers))
            if not continues:
                words = (first.source or "", *place.titles[::-1], *(texts.get(id, "") for id in place.headers[::-1]))
                place_terms = list(dict.fromkeys(terms(" ".join(words))))[:_MAX_PLACE_TERMS]
            counts = Counter(terms(text))
            self._lengths.append(counts.total())
            counts.update(place_terms)
            for term, count in counts.items():
                self._postings[term].extend((row, count))
            self._rows |= dict.fromkeys(passage, row)
            self._passages.append(passage)
            self._first_embeddings.append(min(map(self._keep_embedding, passage)))
            self._priorities.append(0 if place.is_header and first.id in headers else first.priority)
            self._continues.append(continues)
            self._messages.append(first.message)
            self._hashes.append(hash(" ".join(text.split())))

    def remove(self, blocks: Iterable[Summary]) -> None:
        for block in blocks:
            if (row := self._rows.pop(block, None)) is not None:
                self._passages[row], self._priorities[row] = [], 0
        if self._embedded > 2 * len(self._rows) + _SLAB_ROWS:
            kept = list(self._rows)
            self._clear()
            self.add(kept)

    def passages_with(self, term: str, most: int) -> list[list[Summary]]:
        """Returns the passages that contain the term, or nothing if more than `most` contain it."""
        rows = (row for row in self._postings.get(term, array("i"))[::2] if self._priorities[row])
        return found if len(found := [self._passages[row] for row in itertools.islice(rows, most + 1)]) <= most else []

    def search(
        self,
        query: str,
        embedding: NDArray[np.floating],
        limit: int,
        context: str = "",
        only: Collection[int] | None = None,
        without: Collection[int] = (),
        context_weight: float = CONTEXT_WEIGHT,
    ) -> list[Match]:
        """Returns the blocks of the best `limit` passages, the best passage first. Of equal texts it returns one.

        A passage scores its share of the query's words, weighted by rarity, plus its cosine. Both are bounded, so one
        rare word cannot outweigh the meaning. `context` is text around the query, and its words weigh less. A passage
        that matches some words of both outranks one that matches all words of just one. `only` and `without` filter by
        message id.
        """
        priorities = np.array(self._priorities)
        live = priorities > 0
        if only is not None:
            live &= np.isin(self._messages, list(only))
        if without:
            live &= ~np.isin(self._messages, list(without))
        if not live.any():
            return []
        weights = dict.fromkeys(terms(context), context_weight) | dict.fromkeys(terms(query), 1.0)
        present, blocks = self._present_terms(weights, live), int(live.sum())
        absent = sum(weight == 1 for weight in weights.values()) - sum(term.weight == 1 for term in present)
        words = self._bm25([term for term in present if term.weight == 1], live)
        if context_terms := [term for term in present if term.weight < 1]:
            words = words + 2 * context_weight * np.sqrt(words * (around := self._bm25(context_terms, live))) + around
        idf = sum(term.weight * term.idf for term in present) + absent * _idf(blocks, 1) or 1.0
        meaning, words = _z_score_parts(_MEANING_WEIGHT * self._cosines(embedding)[live], words / idf)
        scores = meaning + words
        scores = np.where(scores > 0, scores * priorities[live], scores / priorities[live])
        rows, count = np.flatnonzero(live), min(_MAX_SORTED, len(scores))
        best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        best = best[
            np.lexsort((-best, -np.array(self._messages)[rows[best]], -scores[best]))
        ]  # on a tie, the newest first
        best = best[np.sort(np.unique(np.array(self._hashes)[rows[best]], return_index=True)[1])[:limit]]
        holds = np.array([term.counts[rows[best]] > 0 for term in present]).reshape(-1, len(best)).T.tolist()
        matches = list[Match]()
        numbers = np.stack((scores[best], meaning[best], words[best]), axis=1).tolist()
        for row, (score, *parts), flags in zip(rows[best].tolist(), numbers, holds, strict=True):
            held = list(itertools.compress(present, flags))
            found, coverage = tuple(term.text for term in held), sum(term.weight * term.idf for term in held) / idf
            matches += (Match(block, score, found, coverage, *parts) for block in self._passages[row])
        return matches

    def _keep_embedding(self, block: Summary) -> int:
        row, self._embedded = self._embedded, self._embedded + 1
        if not row % _SLAB_ROWS:
            self._embeddings.append(np.zeros((_SLAB_ROWS, self._width), np.float32))
        self._embeddings[-1][row % _SLAB_ROWS] = block.embedding
        block.embedding = self._embeddings[-1][row % _SLAB_ROWS]
        return row

    def _cosines(self, embedding: NDArray[np.floating]) -> Scores:
        """Each passage has the cosine of its best block."""
        wide = embedding.astype(np.float32)
        wide /= max(float(np.linalg.norm(wide)), 1e-6)
        blocks = np.concatenate([np.einsum("rw,w->r", slab, wide) for slab in self._embeddings])[: self._embedded]
        return np.maximum.reduceat(blocks, np.array(self._first_embeddings))

    def _present_terms(self, weights: dict[str, float], live: NDArray[np.bool_]) -> list[_Term]:
        """Returns the query's terms that occur in some live passage, rarest first."""
        found, passages = [], int(live.sum())
        for text, weight in weights.items():
            if text in self._postings:
                rows, held = np.array(self._postings[text]).reshape(-1, 2).T
                counts = np.zeros(len(live), np.float32)
                counts[rows] = held
                if holders := int(live[rows].sum()):
                    found.append(_Term(text, weight, _idf(passages, holders), counts))
        return sorted(found, key=lambda term: -term.idf)

    def _bm25(self, query_terms: list[_Term], live: NDArray[np.bool_]) -> Scores:
        lengths, nearness = np.array(self._lengths), np.float32(_NEIGHBOUR_WEIGHT) * np.array(self._continues[1:])
        damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / max(lengths[live].mean(), 1))
        scores = np.zeros(len(live), np.float32)
        for term in query_terms:
            own = term.counts / (term.counts + damping)
            near = own.copy()
            np.maximum(near[1:], own[:-1] * nearness, out=near[1:])
            np.maximum(near[:-1], own[1:] * nearness, out=near[:-1])
            scores += term.weight * term.idf * near
        return scores[live]


def _idf(passages: int, holders: int) -> float:
    return math.log((passages + 1) / (holders + 0.5))


def _z_score_parts(first: Scores, second: Scores) -> tuple[Scores, Scores]:
    """The two parts add up to the z-score of `first + second`."""
    deviation = max(float((first + second).std()), 1e-6)
    return (first - first.mean()) / deviation, (second - second.mean()) / deviation
