"""Chooses what a question attends to. That depends on the log, the settings and the question, never on what is hot."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from evoke_client.errors import ContextLengthError, InputError
from evoke_dist.blocks.summary import Summary, count_tokens, take_fitting
from evoke_dist.context.catalog import Catalog
from evoke_dist.context.messages import Message
from evoke_dist.context.plan import Plan
from evoke_dist.context.planner import plan_view
from evoke_dist.context.queries import end_queries, request_queries
from evoke_dist.context.request import task_of
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.compression.chunked_eviction import Compressor
from evoke_dist.engine.generate.layout import Layout, Prompt, unkeyed
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.parts import Origin, in_order, parts, protected_parts, tokens_in, with_sink
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.message import joined, scratch
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies.interface import Policy, TokenPolicy, Turn
from evoke_dist.recall.index import Query, SummaryIndex

_MAX_QUERY_TOKENS = 256

ReadDocument = Callable[[Message, int], Awaitable[None]]  # DocumentReader.read, for one request


class PromptBuilder:
    def __init__(
        self,
        template: ChatTemplate,
        transcript: Transcript,
        index: SummaryIndex,
        catalog: Catalog,
        policy: Policy,
        budget_tokens: int,
        asked: Message,
        sources: list[Message] | None = None,
        reply_start: str = "",
        preamble: Sequence[Summary] = (),
    ) -> None:
        """With `sources`, the question sees no other documents. `preamble` has the chosen blocks of a tiered one."""
        self._template = template
        self._transcript = transcript
        self._index = index
        self._sources = sources
        self.policy = policy
        self.budget_tokens = budget_tokens
        self.asked = asked
        header = template.reply_header(reply_start)
        if policy.bounded and transcript.tokens + asked.tokens + len(header) + BLOCK_TOKENS > budget_tokens:
            room = budget_tokens - sum(message.tokens for message in transcript.protected()) - count_tokens(preamble)
            opened = len(template.generation_prompt)  # of a long reply that is being continued, only the end is shown
            header = np.concatenate((header[:opened], header[opened:][-(room // 3) :]))
        self.layout = Layout(template, transcript, catalog, asked, budget_tokens, header, preamble)
        self._room = self.layout.room_tokens
        self._question_tokens = self.layout.question_tokens

    def history(self) -> list[Message]:
        """The unprotected messages that the question may see."""
        return [message for message in self._sources or self._transcript.in_order() if not message.pinned]

    def search(self, queries: list[Query]) -> Search:
        return Search(self._transcript, self._index, queries, self._sources, self._room)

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

    async def recalling(self, read_document: ReadDocument, max_tokens: int) -> Prompt:
        """What a block policy and the planner choose from a history that does not fit."""
        asked = self.asked
        task = task_of(self._transcript, asked)
        queries = request_queries(self._transcript, asked, self.policy.follow_ups)
        task_tokens = min(sum(message.tokens for message in task), self._room // 4)
        kept_tokens = 2 * BLOCK_TOKENS + (task_tokens + self._room // 4 if task else 0)
        if self._question_tokens <= max(self._room - kept_tokens, self._room // 2):
            return await self._planned(queries, asked.opener, asked.blocks + asked.closer, max_tokens, is_long=False)
        # Such a long message is read as a document, and its blocks are chosen like any others.
        await read_document(asked, self._room)
        if asked.role == "tool":
            question, middle = scratch(joined(asked.closer)), asked.blocks
        else:
            own_queries, question, middle = self._split_long_message(self._room - task_tokens)
            queries = queries if task else own_queries
        try:
            await Offload(Lane.BULK, lambda: self._index.add(middle))
            return await self._planned(queries, scratch(joined(asked.opener)), question, max_tokens, is_long=True)
        finally:
            self._index.remove(middle)

    async def compressed(self, compressor: Compressor) -> Prompt:
        """A token policy's cache, then the text that is not folded into it yet."""
        asked, header = self.asked, self.layout.header()
        async with compressor.folding(self._transcript.in_order()) as eviction:
            free, queries, question = self._room - eviction.shape.cache_tokens, [Query(asked.text)], asked.spans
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
        blocks = [block for message in self.history() for block in message.blocks]
        if count_tokens(blocks) > self._room:
            return None
        passages = self.layout.passages(blocks)
        asked = parts(self.asked.spans, Origin.FRESH)
        opened = len(self.asked.opener)
        asked[opened:opened] = self.layout.labelled(passages) if passages else []
        prompt = self.layout.prompt([], asked)
        prompt.recalled += [part for part in passages if not part.span.framing]
        prompt.expendable = [[part] for part in reversed(passages)]
        spare = self.budget_tokens - tokens_in(with_sink(prompt.parts))
        return prompt if spare >= min(max_tokens, BLOCK_TOKENS) else None

    def _split_long_message(self, room: int) -> tuple[list[Query], list[Summary], list[Summary]]:
        """Returns the queries, the message's two ends joined as one, and the blocks between them."""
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
        return end_queries(template.decode(head.tolist()), template.decode(tail.tolist())), question, middle

    async def _planned(
        self, queries: list[Query], opener: list[Summary], question: list[Summary], max_tokens: int, is_long: bool
    ) -> Prompt:
        transcript = self._transcript
        search = self.search(queries)
        if self.policy.uses_matches or transcript.focus:
            await search.run()
        room = self._room - count_tokens(opener + question) - self.layout.header_tokens
        room -= min(max_tokens, BLOCK_TOKENS, room // 8)  # so that a short reply pushes nothing out
        request = dataclasses.replace(
            self.layout.request(search.found, room),
            is_long=is_long,
            sources={source.id for source in self._sources} if self._sources else None,
            focus=transcript.focus,
        )

        def plan() -> Prompt:
            latest = functools.partial(transcript.latest, shown=request.may_show)
            chosen = self.checked_plan(Turn(room, latest, lambda: search.found, len(queries) > 1, request.is_step))
            prompt = self.layout.from_view(plan_view(request, chosen), opener, question, chosen.refreshed)
            prompt.search = search
            shown = (match.block for match in search.found if match.block in prompt.choices)
            prompt.best_matches = [block for block in shown if not request.message_of(block).is_spoken]
            prompt.passed_over = chosen.passed_over
            if not chosen.recalls_again:
                prompt.recalls_before = None
            if chosen.sinks or (transcript.setup and any(transcript.setup.preamble)):
                with_sink(prompt.parts)
            else:
                del prompt.parts[: len(transcript.system.spans)]
            return prompt

        return await Offload(Lane.CPU, plan)

    def checked_plan(self, turn: Turn) -> Plan:
        plan = self.policy.plan(turn)
        name = type(self.policy).__name__
        recalled = [block for passage in plan.recalled for block in passage]
        tokens = max(plan.recent_tokens, 0) + count_tokens(recalled)
        if tokens > max(turn.room_tokens, 0):
            raise InputError(f"{name}.plan chose {tokens} tokens for a room of {turn.room_tokens}")
        if not all(self._transcript.holds(block) or block.message == self.asked.id for block in recalled):
            raise InputError(f"{name}.plan chose a block that the session does not have")
        return plan


def too_long(tokens: int, budget_tokens: int) -> ContextLengthError:
    return ContextLengthError(
        f"this policy evicts nothing, and {tokens} tokens do not fit in {budget_tokens}: use another"
    )
