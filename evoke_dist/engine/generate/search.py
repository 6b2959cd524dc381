"""One question's searches of the summaries: for the question itself, and for what its reply goes on to speak of."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.engine.kv.manager import Workspace
from evoke_dist.engine.session.message import Message
from evoke_dist.recall import queries
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.terms import terms

_CANDIDATES = 256
_EXCHANGES = 4
_RARE_BLOCKS = 4  # a word in no more blocks than this links them
_WEAKEST_LATER_MATCH = 0.8  # of the question's best
_LAST_WORD = re.compile(r"\w+$")


class Search:
    def __init__(
        self, work: Workspace, index: SummaryIndex, texts: list[str], sources: Sequence[Message] | None
    ) -> None:
        texts = [queries.without_manner(text) for text in texts]
        self._runner, self._index, self._texts = work.runtime.runner, index, texts
        self._only = None if sources is None else {source.id for source in sources}
        exchanges = work.transcript.exchanges(_EXCHANGES)
        said = [(question.text, reply.text) for question, reply in exchanges]
        count = queries.leaned_on(texts[0], said) if len(texts) == 1 and work.policy.follow_ups else 0
        self.follows_up = bool(count)
        self._context = queries.context_of(said[:count])
        self._without = {message.id for exchange in exchanges[:count] for message in exchange}  # they are the query
        self.named, self._rest = (set(), "") if sources else index.headings.singled_out(f"{texts[0]} {self._context}")
        self._asked = {term for text in texts for term in terms(text)}
        self._followed = set(self._asked)
        self.found: Sequence[Match] = ()  # once they have been asked for

    @cached_property
    def embeddings(self) -> NDArray[np.float32]:
        """One for each text, leaning towards the recent turns if it is a follow-up."""
        embedded = self._runner.embed(self._texts + [self._context] * bool(self._context)).astype(np.float32)
        return embedded[:-1] + queries.CONTEXT_WEIGHT * embedded[-1] if self._context else embedded

    def matches(self) -> Sequence[Match]:
        if not self.found:
            searches = [
                self._index.search(text, embedding, _CANDIDATES, self._context, self._only, self._without)
                for text, embedding in zip(self._texts, self.embeddings, strict=True)
            ]
            if self.named:  # its title would be the best match, so the rest of the question is put to it alone
                searches.append(
                    self._index.search(self._rest, self._runner.embed([self._rest])[0], _CANDIDATES, only=self.named)
                )
                said = (
                    set(searches[-1][0].terms) if searches[-1] else set()
                )  # another source that says no more misleads
                searches[0] = [
                    match
                    for match in searches[0]
                    if match.block.source is None or match.block.message in self.named or not said >= set(match.terms)
                ]
            self.found = queries.merged([each for each in searches if each] or [[]])
        return self.found

    def linked(self, reply: str, attended: Collection[Summary]) -> Summary | None:
        """If the reply has just copied a rare word from the context: a block that says more of it, on the topic."""
        word = _LAST_WORD.search(reply[-64:])
        for term in set(terms(word[0] if word else "")) - self._followed:
            self._followed.add(term)
            holders = self._index.holders(term, _RARE_BLOCKS)
            others = [b for b in holders if b not in attended and (self._only is None or b.message in self._only)]
            overlap = {block: len(self._asked.intersection(terms(block.text))) for block in others}
            if len(others) < len(holders) and any(overlap.values()):
                return max(reversed(others), key=lambda block: overlap[block])
        return None

    def resembling(self, passage: str, attended: Collection[Summary]) -> Summary | None:
        """The best match for the reply's last passage, if it is a strong one that is not attended to yet."""
        later = self._index.search(passage, self._runner.embed([passage])[0], 1, self._texts[0], self._only)
        strong = later and self.found and later[0].score >= _WEAKEST_LATER_MATCH * self.found[0].score
        return later[0].block if strong and later[0].block not in attended else None
