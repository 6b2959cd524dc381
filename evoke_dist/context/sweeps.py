"""Tells when a request needs all of the documents, though it did not ask for scope "all"."""

import re

from evoke_dist.context.messages import Message, Messages
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.terms import terms

_LISTING = re.compile(r"\W*(?:please\W+)?(?:list|enumerate|name|extract|find)\s+(?:all|every|each)\b(.*)", re.I)
_MAX_BUDGETS = 8  # a longer sweep takes too long to be begun unasked
_MAX_BLOCKS = 2  # of the request


def needs_sweep(session: Messages, index: SummaryIndex, asked: Message, budget_tokens: int) -> bool:
    """Whether it asks for every instance of something that the documents never call by that word.

    A search then finds only some, and nothing in the reply would show that.
    """
    listing = _LISTING.match(asked.text) if asked.role == "user" and len(asked.blocks) <= _MAX_BLOCKS else None
    if not listing or all(index.has_term(term) for term in terms(listing[1])):
        return False
    tokens = dict.fromkeys((True, False), 0)
    for message in session.messages.values():
        if message.mark:  # an agent has tools for this, and a sweep could not call them
            return False
        tokens[message.is_document] += message.tokens
    return tokens[False] < tokens[True] <= _MAX_BUDGETS * budget_tokens
