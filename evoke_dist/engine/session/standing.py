"""Picks out the turns that hold for a whole conversation: what the user said about themselves, and instructions.

No question's words lead to them, so a search would not find them. No one sign marks them either. A request gets a long
reply where a statement gets a short one, but so does a plain fact, which only its meaning tells apart.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import count_tokens
from evoke_dist.engine.session.message import Message
from evoke_dist.recall.queries import is_question
from evoke_dist.recall.terms import terms

TOPICS = (
    "About me: who I am, my name, my work, where I live, what I like and cannot have.",
    "From now on, always answer this way, and never otherwise.",
)
_MAX_STATEMENT_TOKENS, _MAX_BRIEF_REPLY_TOKENS = 64, 20
_BRIEF_REPLY = 0.2  # added to the cosine with the nearer topic
_LEAST_SCORE = 0.27
_MOST = 32


class StandingTurns:
    def __init__(self, topics: NDArray[np.float32]) -> None:
        """`topics` are the embeddings of TOPICS."""
        self._topics, self.scores = topics, dict[Message, float]()

    def observe(self, said: Message, reply: Message) -> None:
        """The first exchange always stands, since it often sets the task."""
        if not self.scores:
            self.scores[said] = np.inf
        elif count_tokens(said.blocks) <= _MAX_STATEMENT_TOKENS and not is_question(said.text):
            meaning = max((float((self._topics @ np.asarray(each.embedding)).max()) for each in said.blocks), default=0)
            score = meaning + _BRIEF_REPLY * (count_tokens(reply.blocks) <= _MAX_BRIEF_REPLY_TOKENS)
            if score >= _LEAST_SCORE and len(terms(said.text)) > 1:
                self.scores[said] = score

    def forget(self, message: Message) -> None:
        self.scores.pop(message, None)

    def best(self) -> list[Message]:
        """The user's messages, the likeliest first."""
        return heapq.nlargest(_MOST, reversed(self.scores), key=self.scores.__getitem__)
