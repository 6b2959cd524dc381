"""Searches the session's blocks for one question: before the reply, and again for what the reply mentions."""

import dataclasses
import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary, by_passage, text_of
from evoke_dist.engine.scheduler.needs import Lane, Offload, Rerank
from evoke_dist.engine.session.embedding import embed
from evoke_dist.engine.session.message import Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.recall import queries
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.terms import terms

_CANDIDATES = 256
_EXCHANGES = 4
_ASIDE_WEIGHT = 0.15  # of the words around a question, such as "Answer briefly."
_RERANKED = 12
_LOGIT_WEIGHT = 0.4  # of the reranker, beside the search's z-score
_HOP_SHARE = 0.8  # of the best score, which the second hop is raised to
_RARE_PASSAGES = 4  # a word is rare if no more passages than this have it
_WEAKEST_LATER_MATCH = 0.8  # relative to the question's best match
_LAST_WORD = re.compile(r"\w+$")


class Search:
    def __init__(
        self,
        transcript: Transcript,
        index: SummaryIndex,
        texts: list[str],
        sources: Sequence[Message] | None,
        follow_ups: bool,
        without: Collection[int] = (),
    ) -> None:
        """`without` has the ids of messages that are not to be found."""
        split = [queries.split_question(text) for text in texts]
        self._index, self._texts, self._asides = index, [text for text, _ in split], [aside for _, aside in split]
        self._only = None if sources is None else {source.id for source in sources}
        exchanges = transcript.exchanges(_EXCHANGES)
        earlier = [(question.text, reply.text) for question, reply in exchanges]
        count = queries.exchanges_needed(self._texts[0], earlier) if len(texts) == 1 and follow_ups else 0
        self.follows_up = bool(count)
        self._context = queries.context_of(earlier[:count])
        self._without = {message.id for exchange in exchanges[:count] for message in exchange}  # they are the query
        self._without |= set(without)
        self.asked_terms = {term for text in self._texts for term in terms(text)}
        self._followed = set(self.asked_terms)
        self.embeddings: NDArray[np.float32] = np.empty(0, np.float32)  # [texts, width]
        self.found: Sequence[Match] = ()  # after `run`, the best first

    async def embed(self) -> None:
        """A follow-up's embedding is moved towards the turns before it."""
        embedded = (await embed(self._texts + [self._context] * bool(self._context), is_query=True)).astype(np.float32)
        self.embeddings = embedded[:-1] + queries.CONTEXT_WEIGHT * embedded[-1] if self._context else embedded

    async def run(self) -> None:
        await self.embed()
        found = await self._reranked(await Offload(Lane.CPU, self._candidates))
        self.found = await Offload(Lane.CPU, lambda: self._with_second_hop(found))

    def _candidates(self) -> list[Match]:
        weight = queries.CONTEXT_WEIGHT if self._context else _ASIDE_WEIGHT
        searches = [
            self._index.search(text, embedding, _CANDIDATES, self._context or aside, self._only, self._without, weight)
            for text, aside, embedding in zip(self._texts, self._asides, self.embeddings, strict=True)
        ]
        return queries.merge_rankings([each for each in searches if each] or [[]])

    async def _reranked(self, found: list[Match]) -> list[Match]:
        """Raises each of the best passages by how much the reranker prefers it to the worst of them."""
        best = by_passage(found)[:_RERANKED]
        question = f"{self._context} {' '.join(self._texts)}".strip()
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
        hop = self._second_hop(by_passage(found)[0]) if found and found[0].terms else []
        blocks, least = {match.block for match in hop}, _HOP_SHARE * found[0].score if hop else 0.0
        known = [match for match in found if match.block in blocks]
        raised = [dataclasses.replace(match, score=max(least, match.score * bool(known))) for match in known or hop]
        return sorted([match for match in found if match.block not in blocks] + raised, key=lambda match: -match.score)

    def _second_hop(self, best: list[Match]) -> list[Match]:
        """The best passage of another section that has a word of the question and another word of `best`."""
        first, text = best[0].block, text_of(match.block for match in best)
        if missing := " ".join(word for word in self._texts[0].split() if set(terms(word)) - set(best[0].terms)):
            for hop in by_passage(self._index.search(missing, self.embeddings[0], 8, text, self._only, self._without)):
                block, held = hop[0].block, set(hop[0].terms)
                is_elsewhere = (block.message, block.place.headers) != (first.message, first.place.headers)
                if is_elsewhere and held & self.asked_terms and held - self.asked_terms:
                    return hop
        return []

    def linked(self, reply: str, attended: Collection[Summary]) -> Summary | None:
        """If the reply has just copied a rare word from its context, finds another relevant block with that word."""
        word = _LAST_WORD.search(reply[-64:])
        for term in set(terms(word[0] if word else "")) - self._followed:
            self._followed.add(term)
            holders = [block for passage in self._index.passages_with(term, _RARE_PASSAGES) for block in passage]
            holders = [block for block in holders if term in terms(block.text)]
            others = [b for b in holders if b not in attended and (self._only is None or b.message in self._only)]
            overlap = {block: len(self.asked_terms.intersection(terms(block.text))) for block in others}
            if len(others) < len(holders) and any(overlap.values()):
                return max(reversed(others), key=lambda block: overlap[block])
        return None

    async def resembling(self, passage: str, attended: Collection[Summary]) -> Summary | None:
        """The best match for the reply's last block, if it is a strong match and is not attended to yet."""
        (embedding,) = await embed([passage])
        later = await Offload(Lane.CPU, lambda: self._index.search(passage, embedding, 1, self._texts[0], self._only))
        strong = later and self.found and later[0].score >= _WEAKEST_LATER_MATCH * self.found[0].score
        return later[0].block if strong and later[0].block not in attended else None


def _in_its_place(passage: list[Match]) -> str:
    first = passage[0].block
    return f"{' '.join((first.source or '', *first.place.titles))}: {text_of(match.block for match in passage)}"
