"""The retrieval pipeline that EVOKE is compared with: dense search plus BM25, then a cross-encoder.

It has its own BM25, so that a change to EVOKE's search does not move the baseline.
"""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import Stemmer
from numpy.typing import NDArray

from evoke_dist.bench.quality.qa_chunks import Chunk

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_CANDIDATES, _SHOWN = 20, 3
_K1, _B, _FUSION_OFFSET = 1.5, 0.75, 60  # the usual constants of BM25 and of reciprocal rank fusion
_BATCH = 32
_UNSPACED = re.compile("([\u3040-\u30ff\u3400-\u9fff]+)")  # Chinese and Japanese

Embed = Callable[[list[str]], NDArray[Any]]
Rerank = Callable[[str, list[str]], NDArray[Any]]


class BM25:
    def __init__(self, texts: Sequence[str], language: str) -> None:
        self._stem: Callable[[list[str]], list[str]] = list
        with contextlib.suppress(KeyError):  # not every language has a stemmer
            self._stem = Stemmer.Stemmer(language).stemWords
        counts = [Counter(self._terms(text)) for text in texts]
        mean_length = sum(each.total() for each in counts) / len(counts) or 1
        self._size, self._weights = len(texts), defaultdict[str, dict[int, float]](dict)
        for number, each in enumerate(counts):
            damping = _K1 * (1 - _B + _B * each.total() / mean_length)
            for term, count in each.items():
                self._weights[term][number] = count * (_K1 + 1) / (count + damping)

    def scores(self, question: str) -> NDArray[np.float64]:
        scores = np.zeros(self._size)
        for term in dict.fromkeys(self._terms(question)):
            if weights := self._weights.get(term):
                rarity = math.log(1 + (self._size - len(weights) + 0.5) / (len(weights) + 0.5))
                scores[list(weights)] += rarity * np.array(list(weights.values()))
        return scores

    def _terms(self, text: str) -> list[str]:
        """Stemmed words. Text that is written without spaces gives its characters and their pairs."""
        parts = _UNSPACED.split(text.casefold())
        grams = [run[at : at + size] for run in parts[1::2] for size in (1, 2) for at in range(len(run) - size + 1)]
        return self._stem(re.findall(r"\w+", " ".join(parts[::2]))) + grams


class Retriever:
    def __init__(self, chunks: Sequence[Chunk], language: str, embed: Embed, rerank: Rerank) -> None:
        self._chunks, self._embed, self._rerank = chunks, embed, rerank
        texts = [chunk.shown for chunk in chunks]
        self._words = BM25(texts, language)
        batches = [embed(texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH)]
        self._vectors = np.concatenate(batches).astype(np.float32)  # [chunks, width]

    def retrieve(self, question: str) -> list[Chunk]:
        """The best chunks, the best one last."""
        words, meaning = self._words.scores(question), self._vectors @ self._embed([question])[0].astype(np.float32)
        fused = _reciprocal_ranks(meaning) + _reciprocal_ranks(words) * (words > 0)
        candidates = [self._chunks[at] for at in np.argsort(-fused, kind="stable")[:_CANDIDATES]]
        logits = self._rerank(question, [chunk.shown for chunk in candidates])
        return [candidates[at] for at in np.argsort(-logits, kind="stable")[:_SHOWN][::-1]]


def _reciprocal_ranks(scores: NDArray[Any]) -> NDArray[np.float64]:
    return 1.0 / (_FUSION_OFFSET + 1.0 + np.argsort(np.argsort(-scores, kind="stable")))
