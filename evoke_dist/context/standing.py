"""Picks out the turns that hold for a whole conversation: what the user said about themselves, and instructions.

No question's words lead to them, so a search would not find them. No one sign marks them either. A request gets a long
reply where a statement gets a short one, but so does a plain fact, which only its meaning tells apart.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.recall.terms import is_question, terms

TOPICS = (
    "About me: who I am, my name, my work, where I live, what I like and cannot have.",
    "From now on, always answer this way, and never otherwise.",
)
_MAX_BRIEF_REPLY_TOKENS = 20
_BRIEF_REPLY = 0.2  # added to the cosine with the nearer topic
_LEAST_SCORE = 0.27
_MOST = 32


class Standing:
    def __init__(self, topics: NDArray[np.float32]) -> None:
        """`topics` are the embeddings of TOPICS."""
        self._topics = topics
        self._scores: dict[Message, float] = {}

    def observe(self, said: Message, reply: Message) -> None:
        self.forget(said)
        if count_tokens(said.blocks) > BLOCK_TOKENS or is_question(said.text) or len(terms(said.text)) < 2:
            return
        score = max(float((self._topics @ np.asarray(block.embedding)).max()) for block in said.blocks)
        if count_tokens(reply.blocks) <= _MAX_BRIEF_REPLY_TOKENS:
            score += _BRIEF_REPLY
        if score >= _LEAST_SCORE:
            self._scores[said] = score

    def forget(self, message: Message) -> None:
        self._scores.pop(message, None)

    def best(self) -> list[Message]:
        """The user's messages, the likeliest first."""
        return heapq.nlargest(_MOST, self._scores, key=lambda said: (self._scores[said], said.id))
