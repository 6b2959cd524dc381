"""Searches the session's blocks for one question: before the reply, and again for what the reply mentions."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary, by_passage, text_of
from evoke_dist.context.messages import Message, Messages
from evoke_dist.engine.scheduler.needs import Lane, Offload, Rerank
from evoke_dist.engine.session.embedding import embed
from evoke_dist.recall.index import Query, SummaryIndex
from evoke_dist.recall.terms import terms

_SPARE_MATCHES = 1.5  # times the room, since some are in view already and some do not fit
_RERANKED = 12
_LOGIT_WEIGHT = 0.4  # of the reranker, beside the search's z-score
_HOP_SHARE = 0.8  # of the best score, which the second hop is raised to
_RARE_PASSAGES = 4  # a word is rare if no more passages than this have it
_WEAKEST_LATER_MATCH = 0.8  # relative to the question's best match
_LAST_WORD = re.compile(r"\w+$")


class Search:
    def __init__(
        self,
        session: Messages,
        index: SummaryIndex,
        queries: list[Query],
        sources: Sequence[Message] | None,
        room_tokens: int,
    ) -> None:
        """The first query is the question itself."""
        self._session = session
        self._index = index
        self.queries = queries
        self._only = None if sources is None else {source.id for source in sources}
        self._limit_tokens = int(_SPARE_MATCHES * room_tokens)
        self._asked_terms = set(terms(queries[0].text))
        self._followed = set(self._asked_terms)
        self.embeddings: NDArray[np.float32] = np.empty(0, np.float32)  # [queries, width]
        self.found: Sequence[Match] = ()  # after `run`, the best first

    async def embed(self) -> None:
        self.embeddings = (await embed([query.text for query in self.queries], is_query=True)).astype(np.float32)

    async def run(self) -> None:
        await self.embed()
        search = functools.partial(self._index.search, self.queries, self.embeddings, self._limit_tokens, self._only)
        found = await self._reranked(await Offload(Lane.CPU, search))
        self.found = await Offload(Lane.CPU, lambda: self._with_second_hop(found))

    async def _reranked(self, found: list[Match]) -> list[Match]:
        """Raises each of the best passages by how much the reranker prefers it to the worst of them."""
        best = by_passage(found)[:_RERANKED]
        question = self.queries[0].text
        if len(best) < 2 or (logits := await Rerank(question, list(map(_in_its_place, best)))) is None:
            return found
        raised = [
            dataclasses.replace(match, score=match.score + _LOGIT_WEIGHT * gain)
            for passage, gain in zip(best, (logits - logits.min()).tolist(), strict=True)
            for match in passage
        ]
        return sorted(raised, key=lambda match: -match.score) + found[len(raised) :]

    def _with_second_hop(self, found: list[Match]) -> list[Match]:
        """Raises the passage that joins the best one's words to the part of the question that the best one lacks."""
        hop = self._second_hop(found) if found and found[0].terms else []
        if not hop:
            return found
        known = {match.block: match for match in found}
        least = _HOP_SHARE * found[0].score
        for block in hop:
            match = known.get(block, Match(block, least))
            known[block] = dataclasses.replace(match, score=max(least, match.score))
        return sorted(known.values(), key=lambda match: -match.score)

    def _second_hop(self, found: list[Match]) -> list[Summary]:
        """Of the passages in other sections that share a rare word with the best, the one with most that it lacks."""
        first = found[0].block
        best = [match.block for match in found[: len(first.place.passage) or 1]]
        missing = self._asked_terms.difference(found[0].terms)
        shared = Counter[tuple[Summary, ...]]()
        for term in sorted(set(terms(text_of(best))) - self._asked_terms):
            shared.update(map(tuple, self._index.passages_with(term, _RARE_PASSAGES)))
        scores = {match.block: match.score for match in found}

        def worth(passage: tuple[Summary, ...]) -> tuple[int, float]:
            block = passage[0]
            is_elsewhere = (block.message, block.place.headers) != (first.message, first.place.headers)
            is_allowed = self._only is None or block.message in self._only
            held = missing.intersection(terms(" ".join((*block.place.titles, text_of(passage)))))
            return len(held) if is_elsewhere and is_allowed else 0, scores.get(block, 0)

        hop = max(shared, key=worth, default=())
        return list(hop) if hop and worth(hop)[0] else []

    def linked(self, reply: str, attended: Collection[Summary]) -> Summary | None:
        """If the reply has just copied a rare word from its context, finds another relevant block with that word."""
        word = _LAST_WORD.search(reply[-64:])
        for term in set(terms(word[0] if word else "")) - self._followed:
            self._followed.add(term)
            holders = [block for passage in self._index.passages_with(term, _RARE_PASSAGES) for block in passage]
            holders = [block for block in holders if term in terms(block.text)]
            others = [block for block in holders if block not in attended and self._may_add(block)]
            overlap = {block: len(self._asked_terms.intersection(terms(block.text))) for block in others}
            if len(others) < len(holders) and any(overlap.values()):
                return max(reversed(others), key=lambda block: overlap[block])
        return None

    async def resembling(self, passage: str, attended: Collection[Summary]) -> Summary | None:
        """The best match for the reply's last block, if it is a strong match and is not attended to yet."""
        embeddings = await embed([passage])
        later = await Offload(Lane.CPU, lambda: self._index.search([Query(passage)], embeddings, 1, self._only))
        strong = later and self.found and later[0].score >= _WEAKEST_LATER_MATCH * self.found[0].score
        return later[0].block if strong and later[0].block not in attended and self._may_add(later[0].block) else None

    def _may_add(self, block: Summary) -> bool:
        """A turn has its place in the conversation, which cannot change under a reply."""
        message = self._session.messages.get(block.message)
        return bool(message and message.is_document and (self._only is None or message.id in self._only))


def _in_its_place(passage: list[Match]) -> str:
    first = passage[0].block
    return f"{' '.join((first.source or '', *first.place.titles))}: {text_of(match.block for match in passage)}"
