"""Reads a stored text again, when a long prompt needs it and its KV was computed in a narrow window.

That is so if an earlier release read it, or if the session's budget has grown since.
"""

from collections import Counter
from collections.abc import Iterable

from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.context.messages import PREAMBLE, Message
from evoke_dist.engine.ingest.reader import DocumentReader
from evoke_dist.engine.ingest.segments import NARROW_TOKENS, window_for
from evoke_dist.engine.kv.manager import KVManager

_LEAST_SHOWN_TOKENS = 2 * NARROW_TOKENS  # so little combines well enough
_BUDGETS_A_QUESTION = 4  # it begins no further segment once it has read this much


async def widen(kv: KVManager, reader: DocumentReader, shown: Iterable[Summary]) -> dict[int, int]:
    """Returns the messages' new `wide_blocks`. The messages with the most text in view come first."""
    transcript = kv.transcript
    room_tokens = kv.budget_tokens - sum(message.tokens for message in transcript.protected())
    if window_for(kv.budget_tokens, room_tokens) <= NARROW_TOKENS:
        return {}
    narrow = Counter[Message]()
    for block in shown:
        if not block.framing and transcript.holds(block):
            message = transcript.messages[block.message]
            if block.id - message.blocks[0].id >= message.wide_blocks and message.role != PREAMBLE:
                narrow[message] += len(block)
    counts = [(message, tokens) for message, tokens in narrow.most_common() if _is_long(message)]
    if sum(tokens for _, tokens in counts) < _LEAST_SHOWN_TOKENS:
        return {}
    widened = dict[int, int]()
    left_tokens = _BUDGETS_A_QUESTION * kv.budget_tokens
    for message, _ in counts:
        if left_tokens > 0:
            widened[message.id] = await reader.read_again(kv, message, room_tokens, left_tokens)
            left_tokens -= count_tokens(message.blocks[message.wide_blocks : widened[message.id]])
    return widened


def _is_long(message: Message) -> bool:
    """A shorter one had all of itself in its window."""
    return count_tokens(message.blocks[: NARROW_TOKENS + 1]) > NARROW_TOKENS
