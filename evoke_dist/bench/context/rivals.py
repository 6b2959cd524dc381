"""What a user would do without EVOKE: cut the history's beginning, or search the documents."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evoke_dist.api.history import ChatMessage
from evoke_dist.bench.quality import qa_chunks
from evoke_dist.bench.quality.qa_data import ENGLISH
from evoke_dist.bench.quality.qa_rival import BM25, Embed

_FRAMING_TOKENS = 5  # of a message
_EXCHANGE_WEIGHT = 0.5
_BATCH = 32

CountTokens = Callable[[str], int]


def truncated(history: Sequence[ChatMessage], budget_tokens: int, count_tokens: CountTokens) -> str:
    """The system prompt, and the newest whole messages that fit."""
    system = [_text(each) for each in history if each.role == "system"]
    newest_first = [_text(each) for each in reversed(history) if each.role != "system"]
    kept = list[str]()
    for text in system + newest_first:
        budget_tokens -= count_tokens(text) + _FRAMING_TOKENS
        if budget_tokens < 0:
            break
        kept.append(text)
    return "\n".join(kept)


def _text(message: ChatMessage) -> str:
    return message.text + "".join(f"\n{call.name}({call.arguments})" for call in message.calls)


class PlainSearch:
    """Chunks are ranked by the sum of the z-scores of BM25 and of the cosine."""

    def __init__(self, documents: Mapping[str, str], embed: Embed, count_tokens: CountTokens) -> None:
        self._embed = embed
        self._chunks = [chunk.text for chunk in qa_chunks.cut(documents)]
        self._tokens = np.array([count_tokens(chunk) for chunk in self._chunks])
        self._words = BM25(self._chunks, ENGLISH)
        batches = [embed(self._chunks[at : at + _BATCH]) for at in range(0, len(self._chunks), _BATCH)]
        self._vectors = np.concatenate(batches).astype(np.float32)  # [chunks, width]

    def shown(self, question: str, last_exchange: str, budget_tokens: int) -> list[str]:
        scores = self._scores(question)
        if last_exchange:
            scores += _EXCHANGE_WEIGHT * self._scores(last_exchange)
        order = np.argsort(-scores, kind="stable")
        return [self._chunks[at] for at in order[np.cumsum(self._tokens[order]) <= budget_tokens]]

    def _scores(self, query: str) -> NDArray[np.float64]:
        cosines = self._vectors @ self._embed([query])[0].astype(np.float32)
        return _z_scores(self._words.scores(query)) + _z_scores(cosines.astype(np.float64))


def _z_scores(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return (values - float(values.mean())) / max(float(values.std()), 1e-9)
