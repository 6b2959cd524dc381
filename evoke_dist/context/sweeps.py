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
    messages = session.messages.values()
    if any(message.mark for message in messages):  # an agent has tools for this, and a sweep could not call them
        return False
    document_tokens = sum(message.tokens for message in messages if message.is_document)
    other_tokens = sum(message.tokens for message in messages if not message.is_document)
    return other_tokens < document_tokens <= _MAX_BUDGETS * budget_tokens
