"""Chooses the context in which new messages are prefilled, by their size and the session's policy."""

from collections.abc import Sequence
from dataclasses import dataclass

from evoke_dist.api.history import ChatMessage
from evoke_dist.context.messages import Message
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.compression.chunked_eviction import Compressor
from evoke_dist.engine.generate.exact import exact_prefix
from evoke_dist.engine.generate.prompt import too_long
from evoke_dist.engine.ingest.progress import ReadProgress
from evoke_dist.engine.ingest.reader import DocumentReader
from evoke_dist.engine.ingest.segments import window_for
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, in_order, parts, protected_parts, tokens_in, with_sink
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate

_BATCH_TOKENS = 768


@dataclass(frozen=True)
class Arrival:
    """One message, or as many turns as `batch_length` allows."""

    messages: list[Message]
    is_turn: bool
    replaces: Message | None = None
    sent: Sequence[ChatMessage] = ()  # any resent history that ends with them

    @property
    def tokens(self) -> int:
        return sum(message.tokens for message in self.messages)

    def context_tokens(self, transcript: Transcript) -> int:
        """The session's size once it has the messages."""
        return transcript.tokens + self.tokens - (self.replaces.tokens if self.replaces else 0)


def batch_length(turns: Sequence[Message], start: int, transcript: Transcript, budget_tokens: int) -> int:
    """How many turns from `start` on can be prefilled and logged together. At least one."""
    room = budget_tokens - transcript.tokens
    if turns[start].tokens > room:
        protected = sum(message.tokens for message in transcript.protected())
        room = min((budget_tokens - protected - BLOCK_TOKENS) * 3 // 4, _BATCH_TOKENS)
    end = start
    while end < len(turns) and not turns[end].pinned and (room := room - turns[end].tokens) >= 0:
        end += 1
    return max(end - start, 1)


async def prefill(
    kv: KVManager, compressor: Compressor | None, reader: DocumentReader, template: ChatTemplate, arrival: Arrival
) -> None:
    transcript, messages, old = kv.transcript, arrival.messages, arrival.replaces
    progress, context_tokens = ReadProgress(messages[0].name, arrival.tokens), arrival.context_tokens(transcript)
    room = kv.budget_tokens - sum(each.tokens for each in transcript.protected(old))

    async def on_prefill(chunk: list[Part]) -> None:
        await progress.advance(tokens_in(part for part in chunk if part.span.message >= messages[0].id))

    if context_tokens <= kv.budget_tokens:
        before = in_order(transcript, old)
        if exact := await exact_prefix(template, transcript, messages, old, arrival.sent, kv.budget_tokens):
            with working_set(kv) as attended:
                await attended.extend(exact, on_prefill=on_prefill)
            for span in (span for message in messages for span in message.spans if not span.key):
                with working_set(kv) as attended:  # the template's tokens replaced it, but a recall will need its KV
                    await attended.extend(parts([span], Origin.STORED))
            return
    elif not kv.policy.bounded:
        raise too_long(context_tokens, kv.budget_tokens)
    elif compressor:
        if messages[0].pinned:
            await reader.read(kv, messages[0], room)
        if old and transcript.has_folded(old):
            compressor.folded = None
        return await fold(compressor, [*transcript.in_order(old), *messages], kv.budget_tokens)
    elif arrival.is_turn and arrival.tokens <= room - BLOCK_TOKENS:
        recent_tokens = min(room - arrival.tokens, window_for(kv.budget_tokens, room))
        recent = transcript.latest(recent_tokens, lambda each: each is not old)
        before = protected_parts(transcript.protected(old)) + parts(transcript.framed(recent), Origin.STORED)
    else:
        (message,) = messages
        return await reader.read(kv, message, room, old)
    with working_set(kv) as attended:
        new = parts([span for message in messages for span in message.spans], Origin.IN_PLACE)
        await attended.extend(with_sink(before) + new, on_prefill=on_prefill)


async def fold(compressor: Compressor, history: list[Message], budget_tokens: int) -> None:
    if sum(each.tokens for each in history) > budget_tokens:
        async with compressor.folding(history):
            pass
