"""Runs requests on one open session. A request builds its messages aside, and changes the session only by a commit."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Iterable, Sequence

from evoke_client.api.requests import Addition, Question, SessionOptions, SourceFile, text_digest
from evoke_client.api.results import Added, Attachment, Reply, SessionInfo
from evoke_client.errors import CancelledError, InputError, NotFoundError, StoreFullError
from evoke_dist.blocks.keys import BlockKey, Tokens
from evoke_dist.blocks.summary import Summary, take_fitting
from evoke_dist.context.messages import PREAMBLE, Message
from evoke_dist.context.preamble import choose_preamble
from evoke_dist.context.queries import request_queries
from evoke_dist.context.sweeps import needs_sweep
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine import budgets
from evoke_dist.engine.compression.chunked_eviction import Compressor
from evoke_dist.engine.generate.exact import make_exact
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.generate.map_reduce import MapReduce
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.repair import repair
from evoke_dist.engine.generate.reply import ReplyOptions
from evoke_dist.engine.generate.sampling import ReplySampler
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.generate.turn import logged_reply, run_turn
from evoke_dist.engine.ingest.placement import Arrival, fold, prefill
from evoke_dist.engine.ingest.reader import DocumentReader
from evoke_dist.engine.ingest.widening import widen
from evoke_dist.engine.kv.manager import KVManager, KVTiers
from evoke_dist.engine.kv.parts import Origin, Part, parts, protected_parts
from evoke_dist.engine.kv.prefetcher import Prefetcher
from evoke_dist.engine.kv.session_prefetcher import SessionPrefetcher
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.scheduler.needs import Lane, Offload, Reserve, process_text
from evoke_dist.engine.scheduler.page_pool import Account
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.change import Change, Setup
from evoke_dist.engine.session.durable import DurableSession
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.parsing import Parser
from evoke_dist.engine.session.resent_history import ResentHistory, turns_of
from evoke_dist.engine.session.settings import plan_setup
from evoke_dist.engine.session.traces import Trace, prompt_text
from evoke_dist.model.loading import Model
from evoke_dist.model.replies import THINK
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies import TokenPolicy, make_policy
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.machine import process_name, return_free_memory

_ADMISSION_SECONDS = 600.0
_USUAL_REPLY_TOKENS = 2048 + 2 * BLOCK_TOKENS  # a reply whose limit is higher leases the rest only if it gets that far


class SessionHandler:
    """A request must hold the session's lock."""

    def __init__(
        self, durable: DurableSession, model: Model, tiers: KVTiers, reader: DocumentReader, prefetcher: Prefetcher
    ) -> None:
        self.durable, self._model, self._tiers, self._reader = durable, model, tiers, reader
        self.transcript, self.account = durable.transcript, Account(owner=(durable.tenant, durable.name))
        self.parser = Parser(durable.tenant)
        token_bytes = durable.encoding.token_bytes["raw"]
        self.prefetcher = SessionPrefetcher(prefetcher, token_bytes, self.account, self.transcript, durable.index)
        self.last_trace: Trace | None = None  # a turn that is not remembered leaves none in the log
        self.setup_prefilled_tokens = 0  # by the last `configure`
        self._notice: str | None = None
        self._current_codec: str | None = None  # all keys are known to be this model's with this codec

    @property
    def setup(self) -> Setup:
        assert self.transcript.setup, "configure() comes first"
        return self.transcript.setup

    @property
    def budget_tokens(self) -> int:
        return self._budget(self.transcript.protected(), self.setup)

    @property
    def template(self) -> ChatTemplate:
        return self._model.template.with_options(self.setup.template_options)

    def factory(self) -> MessageFactory:
        return MessageFactory(self.template, self.transcript.next_id)

    def info(self) -> SessionInfo:
        return SessionInfo(
            name=self.durable.name,
            budget=self.budget_tokens,
            policy=self.setup.policy,
            codec=self.setup.codec,
            context_tokens=self.transcript.tokens,
            hot_tokens=self.account.hot_tokens,
            peak_hot_tokens=self.account.peak_tokens,
            turns=self.transcript.turns,
            engine=process_name(),
            sources=list(self.transcript.named),
            notice=self._notice,
        )

    async def configure(self, options: SessionOptions, request: RequestInfo, resent: ResentHistory | None) -> None:
        """Logs the settings that the options and a resent history change. Bad ones are refused before any change."""
        transcript, old, encoding = self.transcript, self.transcript.setup, self.durable.encoding
        size = transcript.tokens if old and old.dialect != encoding.dialect else len(options.system or "")
        if resent:
            await resent.parse(self.parser, [at for at, sent in enumerate(resent.messages) if sent.pinned])
        change, protected = await process_text(
            size + (resent.fixed_characters if resent else 0),
            lambda: plan_setup(transcript, options, resent, encoding, self._model.template, self._tiering_limit),
        )
        setup = change.setup
        assert setup
        for name in (resent and resent.question.sources) or ():
            self._source(name)
        self._budget(protected, setup)
        self.setup_prefilled_tokens = 0
        for preamble in (message for message in change.messages if message.role == PREAMBLE):
            await self.durable.check_room(transcript.tokens + preamble.tokens * (not transcript.preamble))
            if all(block.key for block in preamble.blocks):  # it was computed while it was protected
                continue
            async with self._reserved(f"{request.id}/setup", protected, setup=setup) as (kv, _):
                await self._reader.read(kv, preamble, kv.budget_tokens)
                await kv.store.flush(kv.saved)
                self.setup_prefilled_tokens = kv.stats.prefilled_tokens
        if setup != old or change.messages:
            await self.durable.commit(f"{request.id}/setup", change)
        if old and (old.tokenizer != setup.tokenizer or not self._keys_are_current()):
            notice = (
                f"session {self.durable.name!r} was stored with another model, dtype or codec: "
                "its KV is recomputed as needed"
            )
            if notice != self._notice:
                journal.log_event("rebuilt", notice)
            self._notice = notice

    async def add(self, addition: Addition, request: RequestInfo) -> Added:
        if outcome := self.durable.outcomes.get(request.id):
            return Added(**outcome)
        name, file, transcript = addition.name, addition.file, self.transcript
        old = (transcript.named.get(name) if file else transcript.source(name)) if name else None
        name = old.name if old else name
        stored = transcript.files.get(name or "")
        file_name = transcript.file_name(name, file)
        role = addition.role or "user"
        text = await self.parser.visible_text(addition.text, file_name)
        framed, outline = await self.parser.parse(self.template, role, text, file_name)
        build = functools.partial(self.factory().message, role, text, name, addition.pinned, addition.priority)
        message = await process_text(len(text), lambda: build(framed=framed, file_name=file_name, outline=outline))
        message.is_unnamed_document = name is None and addition.role is None
        if old and old.says_the_same(message):
            added = Added(message.tokens, 0, transcript.tokens)
            if name and file and file != stored:
                await self.durable.commit(request.id, Change(files={name: file}, outcome=dataclasses.asdict(added)))
        else:
            if stored and not file:  # the new text is not the file's, so reading its folder must not remove it
                file = SourceFile(text_digest(addition.text), names=stored.names)
            added = await self.append(Arrival([message], addition.role is not None, old), request.id, file)
        journal.log_event("added", f"{added.tokens} tokens, {added.prefilled_tokens} prefilled")
        return added

    async def append(self, arrival: Arrival, request_id: str, file: SourceFile | None = None) -> Added:
        """Computes the messages' KV, and logs them."""
        messages, old, context_tokens = arrival.messages, arrival.replaces, arrival.context_tokens(self.transcript)
        protected = self.transcript.protected(old) + [message for message in messages if message.pinned]
        await self.durable.check_room(context_tokens)
        async with self._reserved(request_id, protected, context_tokens + BLOCK_TOKENS) as (kv, compressor):
            await prefill(kv, compressor, self._reader, self.template, arrival)
            await kv.store.flush(kv.saved)
            added = Added(arrival.tokens, kv.stats.prefilled_tokens, context_tokens)
            change = Change(removed=[old.id] if old else [], messages=messages, outcome=dataclasses.asdict(added))
            change.files = {messages[0].name: file} if messages[0].name and file else {}
            await self._commit(request_id, change, compressor)
        if arrival.is_turn:
            await self.prefetcher.after_turn((), messages[-1:])
        if len(messages[0].segment_starts) > 1:
            await Offload(Lane.CPU, return_free_memory, abandonable=True)
        return added

    async def source_files(self) -> dict[str, SourceFile]:
        files, named = self.transcript.files, self.transcript.named
        return await process_text(
            self.transcript.tokens,
            lambda: {name: files.get(name) or SourceFile(text_digest(each.text)) for name, each in named.items()},
        )

    async def remove(self, name: str, request: RequestInfo) -> None:
        if request.id not in self.durable.outcomes:
            await self.durable.commit(request.id, Change(removed=[self._source(name).id], outcome={}))

    async def recall(self, name: str, request: RequestInfo) -> None:
        """Restores as much of a source as fits the budget, and makes the next turn attend to it."""
        source, protected = self._source(name), self.transcript.protected()
        if not source.pinned:
            await self.durable.commit(request.id, Change(focus=source.id))
            room = self.budget_tokens - sum(message.tokens for message in protected)
            await self._make_hot(parts(take_fitting(source.blocks, room), Origin.STORED), request)

    async def pin(self, name: str, pinned: bool, request: RequestInfo) -> None:
        source = self._source(name)
        self._budget(self.transcript.protected(source) + [source] * pinned, self.setup)
        if source.pinned != pinned:
            await self.durable.commit(request.id, Change(pins={source.id: pinned}))
        if pinned:
            await self._make_hot([], request)

    async def attach(self, key: str, attached: tuple[int, bytes], request: RequestInfo) -> None:
        await self.durable.commit(f"{request.id}/attach", Change(attachments={key: attached}))

    def attachment(self, key: str) -> Attachment | None:
        if not (attached := self.transcript.attachments.get(key)):
            return None
        ids = [turn.id for turn in turns_of(self.transcript)]
        return Attachment(attached[1], ids.index(attached[0]) if attached[0] in ids else None, attached[0] in ids[-1:])

    async def evictable_keys(self, name: str | None) -> list[BlockKey]:
        """The keys of a source, or of all unprotected text. It takes them out of this host's buffers first."""
        if name is not None and self._source(name).pinned:
            raise InputError(f"{name!r} is pinned: unpin it first")
        messages = list(self.transcript.messages.values()) if name is None else [self._source(name)]
        keys = [span.key for message in messages if not message.pinned for span in message.spans if span.key]
        if name is None and self.transcript.folded:
            keys += self.transcript.folded.keys
        await self._tiers.store.flush(keys)
        await self.prefetcher.discard(keys)
        return keys

    async def answer(
        self, question: Question, sampler: ReplySampler, request: RequestInfo, resent: ResentHistory | None = None
    ) -> tuple[Reply, int]:
        """Returns the reply, and the size of the whole history before it. With `resent`, its last message asks."""
        transcript, template, factory = self.transcript, self.template, self.factory()
        header = await process_text(len(question.reply_start), lambda: template.reply_header(question.reply_start))
        if outcome := self.durable.outcomes.get(request.id):
            reply = logged_reply(outcome, transcript)
            if question.echo:
                traces = transcript.traces.newest_first(transcript.spans)
                trace = next((each for each in traces if each["request_id"] == request.id), {})
                reply = dataclasses.replace(reply, prompt=prompt_text(trace, transcript.spans, template.decode_prompt))
            return reply, reply.stats.context_tokens - next(reversed(transcript.messages.values())).tokens + len(header)
        sources = sorted({self._source(name) for name in question.sources or ()}, key=lambda source: source.id)
        if resent:
            await resent.parse(self.parser, [len(resent.messages) - 1])
            build = functools.partial(resent.build, factory, len(resent.messages) - 1)
        else:
            framed, outline = await self.parser.parse(template, "user", question.text, None)
            build = functools.partial(factory.message, "user", question.text, framed=framed, outline=outline)
        asked = await process_text(len(question.text), build)
        if question.remember:
            await self.durable.check_room(transcript.tokens + asked.tokens)
        prompt_tokens = transcript.tokens + asked.tokens + len(header)
        options = self._reply_options(question, sampler, factory, resent, prompt_tokens)
        max_tokens = prompt_tokens + question.max_tokens + 2 * BLOCK_TOKENS
        first_tokens = None if sources or transcript.preamble else prompt_tokens + _USUAL_REPLY_TOKENS
        async with self._reserved(request.id, transcript.protected(), max_tokens, None, first_tokens) as (
            kv,
            compressor,
        ):
            preamble = await self._preamble_blocks(asked, resent, kv.budget_tokens)
            builder = PromptBuilder(
                template,
                transcript,
                self.durable.index,
                self.durable.catalog,
                kv.policy,
                kv.budget_tokens,
                asked,
                sources or None,
                question.reply_start,
                preamble,
            )
            prompt = builder.whole(question.max_tokens, is_resent=resent is not None)
            if prompt and not sources and not question.reply_start:
                sent = resent.messages if resent else ()
                prompt_tokens += await make_exact(prompt, template, transcript, asked, sent, kv.budget_tokens)
                options = dataclasses.replace(options, prompt_tokens=options.prompt_tokens and prompt_tokens)
            prompt = prompt or await self._partial_prompt(builder, question, request, kv, compressor)
            if not compressor:
                await self._widen(kv, (part.span for part in prompt.parts if part.origin is Origin.STORED), request)
                await repair(kv, prompt)
            reply, change = await run_turn(self._model, kv, builder, prompt, question, options, request)
            if question.remember:
                if compressor:
                    await fold(compressor, transcript.in_order() + change.messages, self.budget_tokens)
                await self._commit(request.id, change, compressor)
        self.last_trace = change.trace
        with contextlib.suppress(CancelledError):  # the turn is complete, and perhaps logged
            await self.prefetcher.after_turn(prompt.search.found if prompt.search else (), change.messages[1:])
        return reply, prompt_tokens

    def _reply_options(
        self,
        question: Question,
        sampler: ReplySampler,
        factory: MessageFactory,
        resent: ResentHistory | None,
        prompt_tokens: int,
    ) -> ReplyOptions:
        def to_message(text: str, blocks: Sequence[Tokens]) -> Message:
            return factory.message("assistant", question.reply_start + text, first_blocks=blocks)

        if not resent:
            return ReplyOptions(sampler, to_message)
        first_piece = THINK if self.template.opens_reasoning and not question.reply_start else ""
        return ReplyOptions(sampler, functools.partial(resent.build_reply, factory), first_piece, prompt_tokens)

    async def _preamble_blocks(self, asked: Message, resent: ResentHistory | None, budget_tokens: int) -> list[Summary]:
        if not (preamble := self.transcript.preamble):
            return []
        room = budget_tokens - sum(message.tokens for message in self.transcript.protected())
        queries = request_queries(self.transcript, asked, follow_ups=False)
        search = Search(self.transcript, self.durable.preamble_index, queries, None, preamble.tokens)
        await search.run()
        ranked = [match.block for match in search.found]
        used_tools = await Offload(Lane.CPU, lambda: resent.used_tools(self.transcript)) if resent else []
        chosen = await Offload(Lane.CPU, lambda: choose_preamble(preamble, ranked, used_tools, room))
        return sorted(chosen, key=lambda block: block.id)

    async def _partial_prompt(
        self,
        builder: PromptBuilder,
        question: Question,
        request: RequestInfo,
        kv: KVManager,
        compressor: Compressor | None,
    ) -> Prompt:
        """The prompt for a session that does not fit its budget."""
        if compressor and question.scope != "all":
            return await builder.compressed(compressor)
        await self._reader.read_marks(kv, builder.layout.marks[:2], builder.asked)
        may_sweep = kv.policy.sweeps_lists and not self.setup.tools
        index = self.durable.index
        if question.scope == "all" or (
            may_sweep and needs_sweep(self.transcript, index, builder.asked, kv.budget_tokens)
        ):
            await self._widen(kv, (block for message in builder.history() for block in message.blocks), request)
            return await MapReduce(self._model, kv, builder, question).prompt()
        return await builder.recalling(functools.partial(self._reader.read, kv), question.max_tokens)

    async def _widen(self, kv: KVManager, shown: Iterable[Summary], request: RequestInfo) -> None:
        if widened := await widen(kv, self._reader, shown):
            await kv.store.flush(kv.saved)
            with contextlib.suppress(StoreFullError):  # this entry only avoids computing the same KV again
                await self.durable.commit(f"{request.id}/widen/{min(widened.items())}", Change(widened=widened))

    async def _make_hot(self, unprotected: list[Part], request: RequestInfo) -> None:
        protected = self.transcript.protected()
        async with self._reserved(request.id, protected) as (kv, _):
            with working_set(kv) as attended:
                await attended.extend(protected_parts(protected) + unprotected)

    @contextlib.asynccontextmanager
    async def _reserved(
        self,
        request_id: str,
        protected: list[Message],
        max_tokens: int | None = None,
        setup: Setup | None = None,
        first_tokens: int | None = None,
    ) -> AsyncIterator[tuple[KVManager, Compressor | None]]:
        """Reserves the budget, or only `max_tokens` if the request cannot need more, so that more can run at once."""
        setup, transcript = setup or self.setup, self.transcript
        policy = make_policy(setup.policy)
        budget = min(budget := self._budget(protected, setup), max_tokens or budget)
        space, compressor = self._model.key_space(self.durable.tenant, setup.codec), None
        may_grow = first_tokens and first_tokens < budget and not isinstance(policy, TokenPolicy)
        room = Reserve(self.account, budget, _ADMISSION_SECONDS, first_tokens if may_grow else None)
        async with self._tiers.reserve(room, space, transcript, policy) as kv:
            if isinstance(policy, TokenPolicy):
                compressor = Compressor(kv, self._model, policy, transcript.folded)
            with self.durable.computing(lambda: kv.saved + kv.reused):
                yield kv, compressor
            if compressor and compressor.folded and compressor.folded.through >= transcript.next_id:
                compressor.folded = transcript.folded  # the new caches hold a question that was not remembered
            if transcript.rekeyed or (compressor and compressor.folded is not transcript.folded):
                with contextlib.suppress(StoreFullError):  # this entry only avoids computing the same KV again
                    await self._commit(f"{request_id}/remap", Change(), compressor)

    async def _commit(self, request_id: str, change: Change, compressor: Compressor | None) -> None:
        if compressor and compressor.folded is not self.transcript.folded:
            change.folded = compressor.folded
        await self.durable.commit(request_id, change)
        if compressor:
            compressor.folded = self.transcript.folded

    def _keys_are_current(self) -> bool:
        if self._current_codec != (codec := self.setup.codec):
            space, spans = self._model.key_space(self.durable.tenant, codec), self.transcript.spans.values()
            self._current_codec = codec if all(space.owns(span.key) for span in spans if span.key) else None
        return self._current_codec is not None

    def _budget(self, protected: list[Message], setup: Setup) -> int:
        tokens = sum(message.tokens for message in protected)
        return budgets.resolve(setup.budget, make_policy(setup.policy), tokens, self._model)

    def _tiering_limit(self, setup: Setup) -> int | None:
        return budgets.tiering_limit(setup.budget, make_policy(setup.policy), self._model)

    def _source(self, name: str) -> Message:
        if not (source := self.transcript.source(name)):
            raise NotFoundError(f"session {self.durable.name!r} has no source named {name!r}")
        return source
