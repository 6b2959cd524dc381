"""A hybrid search index over a session's passages: embedding similarity plus BM25.

A passage is a run of blocks that is understood only as a whole: a sentence, a function, a row or an utterance.
"""

import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary, count_tokens, passages_in, text_of
from evoke_dist.recall.terms import terms

# Passages are short and similar in length, so containing a term matters more than repeating it.
_BM25_K1, _BM25_B = 0.5, 0.3
_MEANING_WEIGHT = 0.7  # of the cosine, beside the share of the query's words
_NEIGHBOUR_WEIGHT = 0.55  # what a word counts for in the passages next to its own
_MAX_PLACE_TERMS = 48
_MAX_QUERY_TERMS = 64  # the rarest
_NEARBY_PASSAGES = 12  # on each side
_NEARBY_DECAY = 0.95  # for each passage in between
_NEARBY_WEIGHT = 1.5
_SORTED_AT_LEAST = 1024  # passages, since many may be equal
_SLAB_ROWS = 256

Scores = NDArray[np.float32]


class Query(NamedTuple):
    text: str
    weight: float = 1.0
    without: Collection[int] = ()  # the ids of the messages that its text comes from, which it does not raise


class _Term(NamedTuple):
    text: str
    idf: float
    rows: NDArray[np.int32]  # of the passages that have it
    counts: NDArray[np.int32]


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
        self._messages = array("q")
        self._hashes = array("q")
        self._tokens = array("q")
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
            section = (first.message, place.titles, place.headers)
            continues = section == previous
            previous = section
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
            self._tokens.append(count_tokens(passage))
            self._hashes.append(hash(" ".join(text.split())))

    def remove(self, blocks: Iterable[Summary]) -> None:
        for block in blocks:
            if (row := self._rows.pop(block, None)) is not None:
                self._passages[row], self._priorities[row] = [], 0
        if self._embedded > 2 * len(self._rows) + _SLAB_ROWS:
            kept = list(self._rows)
            self._clear()
            self.add(kept)

    def has_term(self, term: str) -> bool:
        return any(self._priorities[row] for row in self._postings.get(term, array("i"))[::2])

    def passages_with(self, term: str, most: int) -> list[list[Summary]]:
        """Returns the passages that contain the term, or nothing if more than `most` contain it."""
        rows = (row for row in self._postings.get(term, array("i"))[::2] if self._priorities[row])
        return found if len(found := [self._passages[row] for row in itertools.islice(rows, most + 1)]) <= most else []

    def search(
        self,
        queries: Sequence[Query],
        embeddings: NDArray[np.floating],
        limit_tokens: int,
        only: Collection[int] | None = None,
    ) -> list[Match]:
        """Returns the blocks of the best passages, until they have `limit_tokens`. Of equal texts it returns one.

        For each query, a passage scores its share of the words, weighted by rarity, plus its cosine. Both are bounded,
        so one rare word cannot outweigh the meaning. The queries' z-scores are added, by weight. A match's `terms` and
        `coverage` are the first query's. `embeddings` is [queries, width], and `only` filters by message id.
        """
        priorities = np.array(self._priorities)
        messages = np.array(self._messages)
        live = priorities > 0
        if only is not None:
            live &= np.isin(messages, list(only))
        if not live.any():
            return []
        rows = np.flatnonzero(live)
        messages = messages[rows]
        meaning = np.zeros(len(rows), np.float32)
        words = np.zeros(len(rows), np.float32)
        weighed = [self._weighed_terms(query.text, live) for query in queries]
        for query, cosines, (present, total_idf) in zip(queries, self._cosines(embeddings), weighed, strict=True):
            weights = query.weight * np.isin(messages, list(query.without), invert=True)
            parts = _z_score_parts(_MEANING_WEIGHT * cosines[rows], self._bm25(present, live)[rows] / total_idf)
            meaning += weights * parts[0]
            words += weights * parts[1]
        meaning, words = _z_score_parts(meaning, words)
        scores = meaning + words
        scores = np.where(scores > 0, scores * priorities[rows], scores / priorities[rows])
        nearby = _NEARBY_WEIGHT * _best_nearby(scores, messages)
        best = self._best(rows, scores + nearby, limit_tokens)
        best = best[np.lexsort((-best, -messages[best], -scores[best]))]  # on a tie, the newest first
        own, _ = weighed[0]
        others = {term.text: term for present, _ in weighed[1:] for term in present}
        idfs = np.array([term.idf for term in own])
        holds = _holds(rows[best], own)
        coverages = holds @ idfs / max(idfs.sum(), 1e-6)
        numbers = np.stack((scores[best], coverages, meaning[best], words[best], nearby[best]), axis=1).tolist()
        held = _texts_held(holds, [term.text for term in own])
        held_of_others = _texts_held(_holds(rows[best], list(others.values())), list(others))
        matches = list[Match]()
        for at, row in enumerate(rows[best].tolist()):
            score, coverage, by_meaning, by_words, near = numbers[at]
            for block in self._passages[row]:
                matches.append(Match(block, score, held[at], coverage, by_meaning, by_words, near, held_of_others[at]))
        return matches

    def _best(self, rows: NDArray[np.intp], scores: Scores, limit_tokens: int) -> NDArray[np.intp]:
        """Indices into `rows`. Of equal texts it keeps the best or, on a tie, the newest."""
        count = min(_SORTED_AT_LEAST + limit_tokens // 4, len(scores))
        best = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        best = best[np.lexsort((-best, -np.array(self._messages)[rows[best]], -scores[best]))]
        _, firsts = np.unique(np.array(self._hashes)[rows[best]], return_index=True)
        best = best[np.sort(firsts)]
        ends = np.cumsum(np.array(self._tokens)[rows[best]])
        return best[: np.searchsorted(ends, limit_tokens) + 1]

    def _keep_embedding(self, block: Summary) -> int:
        row, self._embedded = self._embedded, self._embedded + 1
        if not row % _SLAB_ROWS:
            self._embeddings.append(np.zeros((_SLAB_ROWS, self._width), np.float32))
        self._embeddings[-1][row % _SLAB_ROWS] = block.embedding
        block.embedding = self._embeddings[-1][row % _SLAB_ROWS]
        return row

    def _cosines(self, embeddings: NDArray[np.floating]) -> Scores:
        """[queries, passages]. Each passage has the cosine of its best block."""
        wide = embeddings.astype(np.float32)
        slabs = [np.einsum("qw,rw->qr", wide, slab) for slab in self._embeddings]
        blocks = np.concatenate(slabs, axis=1)[:, : self._embedded]
        return np.maximum.reduceat(blocks, np.array(self._first_embeddings), axis=1)

    def _weighed_terms(self, query: str, live: NDArray[np.bool_]) -> tuple[list[_Term], float]:
        """The query's terms that some live passage has, rarest first, and the weight of all its terms."""
        present = list[_Term]()
        passages = int(live.sum())
        wanted = dict.fromkeys(terms(query))
        for text in wanted:
            if text in self._postings:
                rows, counts = np.array(self._postings[text]).reshape(-1, 2).T
                if holders := int(live[rows].sum()):
                    present.append(_Term(text, _idf(passages, holders), rows, counts))
        absent_idf = (len(wanted) - len(present)) * _idf(passages, 1)
        present = sorted(present, key=lambda term: -term.idf)[:_MAX_QUERY_TERMS]
        return present, sum(term.idf for term in present) + absent_idf or 1.0

    def _bm25(self, query_terms: list[_Term], live: NDArray[np.bool_]) -> Scores:
        lengths = np.array(self._lengths)
        damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / max(lengths[live].mean(), 1))
        nearness = np.append(np.float32(_NEIGHBOUR_WEIGHT) * np.array(self._continues), np.float32(0))
        scores = np.zeros(len(live) + 1, np.float32)  # the last is for the neighbours of the first and the last row
        for _, idf, rows, counts in query_terms:
            own = idf * counts / (counts + damping[rows])
            near = np.zeros_like(scores)
            near[rows - 1] = own * nearness[rows]
            near[rows + 1] = np.maximum(near[rows + 1], own * nearness[rows + 1])
            near[rows] = np.maximum(near[rows], own)
            scores += near
        return scores[:-1]


def _holds(rows: NDArray[np.intp], wanted: list[_Term]) -> NDArray[np.bool_]:
    """[rows, terms]. A term's rows are ascending."""
    holds = np.zeros((len(rows), len(wanted)), np.bool_)
    for at, term in enumerate(wanted):
        holds[:, at] = term.rows.take(np.searchsorted(term.rows, rows), mode="clip") == rows
    return holds


def _texts_held(holds: NDArray[np.bool_], texts: list[str]) -> list[tuple[str, ...]]:
    return [tuple(itertools.compress(texts, flags)) for flags in holds.tolist()]


def _best_nearby(scores: Scores, messages: NDArray[np.int64]) -> Scores:
    """For each passage, the best score at or around it in its message, lessened by the distance."""
    best = np.maximum(scores, 0)
    decay = np.float32(_NEARBY_DECAY) * (messages[1:] == messages[:-1])
    for _ in range(_NEARBY_PASSAGES):
        forward = best[:-1] * decay
        backward = best[1:] * decay
        np.maximum(best[1:], forward, out=best[1:])
        np.maximum(best[:-1], backward, out=best[:-1])
    return best


def _idf(passages: int, holders: int) -> float:
    return math.log((passages + 1) / (holders + 0.5))


def _z_score_parts(first: Scores, second: Scores) -> tuple[Scores, Scores]:
    """The two parts add up to the z-score of `first + second`."""
    deviation = max(float((first + second).std()), 1e-6)
    return (first - first.mean()) / deviation, (second - second.mean()) / deviation
