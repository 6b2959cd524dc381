"""Searches the session's blocks for one question: before the reply, and again for what the reply mentions."""

import re
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.embedding import embed
from evoke_dist.engine.session.message import Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.recall import queries
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.terms import terms

_CANDIDATES = 256
_EXCHANGES = 4
_RARE_BLOCKS = 4  # a word is rare if no more blocks than this have it
_WEAKEST_LATER_MATCH = 0.8  # relative to the question's best match
_LAST_WORD = re.compile(r"\w+$")


class Search:
    """Call `embed` before `matches`."""

    def __init__(
        self,
        transcript: Transcript,
        index: SummaryIndex,
        texts: list[str],
        sources: Sequence[Message] | None,
        follow_ups: bool,
    ) -> None:
        self._index, self._texts = index, (texts := [queries.strip_instructions(text) for text in texts])
        self._only = None if sources is None else {source.id for source in sources}
        exchanges = transcript.exchanges(_EXCHANGES)
        earlier = [(question.text, reply.text) for question, reply in exchanges]
        count = queries.exchanges_needed(texts[0], earlier) if len(texts) == 1 and follow_ups else 0
        self.follows_up = bool(count)
        self._context = queries.context_of(earlier[:count])
        self._without = {message.id for exchange in exchanges[:count] for message in exchange}  # they are the query
        # The sources that the question names, and the rest of the question.
        self.named, self._rest = (set(), "") if sources else index.headings.named_sources(f"{texts[0]} {self._context}")
        self._rest = self._rest or texts[0]  # the question may be nothing but a name
        self._asked = {term for text in texts for term in terms(text)}
        self._followed = set(self._asked)
        self.embeddings: NDArray[np.float32] = np.empty(0, np.float32)  # [texts, width]
        self._rest_embedding = self.embeddings
        self.found: Sequence[Match] = ()  # once `matches` has been called

    async def embed(self) -> None:
        """A follow-up's embedding is moved towards the turns before it."""
        embedded = (await embed(self._texts + [self._context] * bool(self._context))).astype(np.float32)
        self.embeddings = embedded[:-1] + queries.CONTEXT_WEIGHT * embedded[-1] if self._context else embedded
        if self.named:
            self._rest_embedding = (await embed([self._rest]))[0].astype(np.float32)

    def matches(self) -> Sequence[Match]:
        """The best first. The first call searches, so it belongs on a worker."""
        if not self.found:
            searches = [
                self._index.search(text, self.embeddings[at], _CANDIDATES, self._context, self._only, self._without)
                for at, text in enumerate(self._texts)
            ]
            if self.named:  # a named source's title would be the best match, so search it without the name
                searches.append(
                    within := self._index.search(self._rest, self._rest_embedding, _CANDIDATES, only=self.named)
                )
                covered = set(within[0].terms) if within else set()
                searches[0] = [  # another source would only mislead, unless it has more of the question's words
                    match
                    for match in searches[0]
                    if match.block.source is None or match.block.message in self.named or set(match.terms) - covered
                ]
            self.found = queries.merge_rankings([each for each in searches if each] or [[]])
        return self.found

    def linked(self, reply: str, attended: Collection[Summary]) -> Summary | None:
        """If the reply has just copied a rare word from its context, finds another relevant block with that word."""
        word = _LAST_WORD.search(reply[-64:])
        for term in set(terms(word[0] if word else "")) - self._followed:
            self._followed.add(term)
            holders = self._index.blocks_with(term, _RARE_BLOCKS)
            others = [b for b in holders if b not in attended and (self._only is None or b.message in self._only)]
            overlap = {block: len(self._asked.intersection(terms(block.text))) for block in others}
            if len(others) < len(holders) and any(overlap.values()):
                return max(reversed(others), key=lambda block: overlap[block])
        return None

    async def resembling(self, passage: str, attended: Collection[Summary]) -> Summary | None:
        """The best match for the reply's last block, if it is a strong match and is not attended to yet."""
        (embedding,) = await embed([passage])
        later = await Offload(Lane.CPU, lambda: self._index.search(passage, embedding, 1, self._texts[0], self._only))
        strong = later and self.found and later[0].score >= _WEAKEST_LATER_MATCH * self.found[0].score
        return later[0].block if strong and later[0].block not in attended else None
