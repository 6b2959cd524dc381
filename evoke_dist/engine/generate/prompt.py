"""Chooses what a question attends to. That depends on the log, the settings and the question, never on what is hot."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from evoke_dist.blocks.summary import Summary, count_tokens, take_fitting
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.compression.chunked_eviction import Compressor
from evoke_dist.engine.generate.agent import agent_queries, task_in_view
from evoke_dist.engine.generate.layout import Layout, Prompt, unkeyed
from evoke_dist.engine.generate.planner import Planner
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.parts import Origin, in_order, parts, protected_parts, tokens_in, with_sink
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.message import Message, joined, scratch
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import ContextLengthError, InputError
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies.interface import Policy, TokenPolicy
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.queries import queries_at_ends

_MAX_QUERY_TOKENS = 256

ReadDocument = Callable[[Message, int], Awaitable[None]]  # DocumentReader.read, for one request


class PromptBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        transcript: Transcript,
        index: SummaryIndex,
        policy: Policy,
        budget_tokens: int,
        asked: Message,
        sources: list[Message] | None = None,
        reply_start: str = "",
        preamble: Sequence[Summary] = (),
    ) -> None:
        """With `sources`, the question sees no other documents. `preamble` has the chosen blocks of a tiered one."""
        self._template, self._transcript, self._index, self._sources = template, transcript, index, sources
        self.policy, self.budget_tokens, self.asked = policy, budget_tokens, asked
        header = template.reply_header(reply_start)
        if policy.bounded and transcript.tokens + asked.tokens + len(header) + BLOCK_TOKENS > budget_tokens:
            room = budget_tokens - sum(message.tokens for message in transcript.protected()) - count_tokens(preamble)
            opened = len(template.generation_prompt)  # of a long reply that is being continued, only the end is shown
            header = np.concatenate((header[:opened], header[opened:][-(room // 3) :]))
        self.layout = Layout(template, transcript, asked, budget_tokens, header, preamble)
        self._room, self._question_tokens = self.layout.room_tokens, self.layout.question_tokens

    def history(self) -> list[Message]:
        """The unprotected messages that the question may see."""
        return [message for message in self._sources or self._transcript.in_order() if not message.pinned]

    def search(self, queries: list[str], without: Sequence[int] = ()) -> Search:
        return Search(self._transcript, self._index, queries, self._sources, self.policy.follow_ups, without)

    def whole(self, max_tokens: int, is_resent: bool) -> Prompt | None:
        """The whole history in order, if it fits. The store may already have the beginning of a resent message."""
        transcript, asked, bounded = self._transcript, self.asked, self.policy.bounded
        if self._sources and isinstance(self.policy, TokenPolicy):
            raise InputError("this policy's caches mix all sources, so it cannot limit a question to some")
        if self._sources:
            return self._whole_sources(max_tokens if bounded else 0)
        if transcript.preamble:
            return None
        spare = self.budget_tokens - transcript.tokens - self._question_tokens
        if spare < max_tokens and (spare < 0 or (bounded and self._room - self._question_tokens < BLOCK_TOKENS)):
            if not bounded:
                raise too_long(self.budget_tokens - spare, self.budget_tokens)
            return None
        placed, header = in_order(transcript), self.layout.header()
        known = len(asked.spans) - len(asked.closer) - 1 if is_resent and len(asked.blocks) > 1 else 0
        question = parts(asked.spans[:known], Origin.IN_PLACE) + parts(asked.spans[known:], Origin.FRESH)
        return Prompt(placed + question + header, header, [p for p in placed if not transcript.protects(p.span)])

    async def recalling(self, read_document: ReadDocument, standing: list[Message]) -> Prompt:
        """The blocks that a block policy chooses from a history that does not fit. `standing` is the best first."""
        asked = self.asked
        task = task_in_view(self._transcript, asked, self._room)
        kept_tokens = 2 * BLOCK_TOKENS + (count_tokens(task) + self._room // 4) * bool(task)
        if self._question_tokens <= max(self._room - kept_tokens, self._room // 2):
            queries = agent_queries(self._transcript, asked) if task else [asked.text]
            return await self._recalling(queries, asked.opener, asked.blocks + asked.closer, standing, task)
        # Such a long message is a document with a question at its start or end, so it recalls from its own middle.
        await read_document(asked, self._room)
        queries, question, middle = self._split_long_message(self._room - count_tokens(task))
        queries = agent_queries(self._transcript, asked) if task else queries
        try:
            await Offload(Lane.BULK, lambda: self._index.add(middle))
            return await self._recalling(queries, scratch(joined(asked.opener)), question, standing, task)
        finally:
            self._index.remove(middle)

    async def compressed(self, compressor: Compressor) -> Prompt:
        """A token policy's cache, then the text that is not folded into it yet."""
        asked, header = self.asked, self.layout.header()
        async with compressor.folding(self._transcript.in_order()) as eviction:
            free, queries, question = self._room - eviction.shape.cache_tokens, [asked.text], asked.spans
            if self._question_tokens > free * 3 // 4:
                eviction.history.append(asked)
                await eviction.fold()
                queries, ends, _ = self._split_long_message(free)
                question = scratch(joined(asked.opener)) + ends
            number = 0
            if len(eviction.folded.caches) > 1:
                await (search := self.search(queries)).embed()
                number = eviction.nearest(search.embeddings.sum(axis=0))
            cache = [await eviction.restore(number)] if eviction.folded.caches else []
            own = parts(question, Origin.FRESH) + header
            unfolded = take_fitting(reversed(eviction.unfolded()), self._room - tokens_in(cache, own))[::-1]
        recent = parts(map(unkeyed, unfolded), Origin.IN_PLACE)
        protected = with_sink(protected_parts(self._transcript.protected()))
        return Prompt(protected + cache + recent + own, header, recent, other_tokens=tokens_in(cache))

    def _whole_sources(self, max_tokens: int) -> Prompt | None:
        blocks = [[block] for message in self.history() for block in message.blocks]
        if sum(map(count_tokens, blocks)) > self._room:
            return None
        prompt = self.layout.prompt(self.layout.passages(blocks), self.asked.spans)
        spare = self.budget_tokens - tokens_in(with_sink(prompt.parts))
        return prompt if spare >= min(max_tokens, self._room // 4) else None

    def _split_long_message(self, room: int) -> tuple[list[str], list[Summary], list[Summary]]:
        """Returns the texts to search for, the message's two ends joined as one, and the blocks between them."""
        asked, template, body = self.asked, self._template, joined(self.asked.blocks)
        end_tokens = min(room // 3, _MAX_QUERY_TOKENS) // 2
        head, tail = body[:end_tokens], body[-end_tokens:]
        question = scratch(np.concatenate((head, template.encode("\n...\n"), tail, joined(asked.closer))))
        ends = np.cumsum([len(block) for block in asked.blocks])
        middle = [
            block
            for block, end in zip(asked.blocks, ends, strict=True)
            if end > end_tokens and end - len(block) < len(body) - end_tokens
        ]
        return queries_at_ends(template.decode(head.tolist()), template.decode(tail.tolist())), question, middle

    async def _recalling(
        self,
        queries: list[str],
        opener: list[Summary],
        question: list[Summary],
        standing: list[Message],
        task: list[Summary],
    ) -> Prompt:
        # A task that is shown whole would only outrank what it asks for.
        is_whole = task and self._transcript.messages[task[0].message].tokens == count_tokens(task)
        search = self.search(queries, [task[0].message] if is_whole else [])
        if self.policy.uses_matches or self._transcript.focus:
            await search.run()
        planner = Planner(self._transcript, self._index, self.layout, search, self._sources)
        return await Offload(Lane.CPU, lambda: planner.prompt(self.policy, opener + question, standing, task))


def too_long(tokens: int, budget_tokens: int) -> ContextLengthError:
    return ContextLengthError(
        f"this policy evicts nothing, and {tokens} tokens do not fit in {budget_tokens}: use another"
    )
