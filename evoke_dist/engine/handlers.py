"""The handler of each call that an engine takes. They run on the engine's scheduler."""

import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from evoke_client.api import calls
from evoke_client.api.calls import EngineCall
from evoke_client.api.requests import Identity, Question, SessionOptions, SourceFile
from evoke_client.api.results import Added, Attachment, CountedReply, Reply, SessionInfo
from evoke_client.errors import (
    AccessError,
    CancelledError,
    DamagedError,
    EvokeError,
    InputError,
    ModelError,
    NotFoundError,
    OtherConversationError,
    RerouteError,
    StoreError,
    StoreFullError,
    UnavailableError,
)
from evoke_dist.api import internal
from evoke_dist.api.history import History, StoredTurns
from evoke_dist.context.catalog import Catalog
from evoke_dist.context.messages import Message
from evoke_dist.context.standing import Standing
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine import budgets, history_sync
from evoke_dist.engine.erasing import Eraser
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.raw_prompt import raw_prompt
from evoke_dist.engine.generate.reply import ReplyOptions
from evoke_dist.engine.generate.sampling import prepared_sampler
from evoke_dist.engine.generate.turn import run_turn
from evoke_dist.engine.ingest.progress import ReadProgress
from evoke_dist.engine.ingest.reader import DocumentReader
from evoke_dist.engine.ingest.sharing import ReadSegment
from evoke_dist.engine.kv.manager import KVTiers
from evoke_dist.engine.kv.prefetcher import Prefetcher
from evoke_dist.engine.open_sessions import OpenSessions
from evoke_dist.engine.scheduler.needs import Lane, LockSession, Offload, Reserve, process_text
from evoke_dist.engine.scheduler.page_pool import Account, PagePool
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.durable import DurableSession, Encoding
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.resent_history import ResentHistory, last_use, read_transcript, turns_of
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.engine.session_handler import SessionHandler
from evoke_dist.model.loading import Model
from evoke_dist.policies import DEFAULT_POLICY, Policy, make_policy
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.store.interface import Storage
from evoke_dist.telemetry import journal

T = TypeVar("T")

_QUEUE_SECONDS = 3600.0
_HELP_SECONDS = 0.1  # a busy engine does not help
_STORE_ERRORS = (StoreError, UnavailableError, AccessError)
_OUTCOMES = {
    CancelledError: "cancelled",
    InputError: "refused",
    StoreFullError: "refused",
    OtherConversationError: "rerouted",
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Handlers:
    model: Model
    storage: Storage
    quotas_bytes: Mapping[str, int]  # by tenant
    encoding: Encoding
    reader: DocumentReader
    tiers: KVTiers
    pool: PagePool
    prefetcher: Prefetcher
    open_sessions: OpenSessions
    eraser: Eraser

    async def run(self, call: EngineCall[T], request: RequestInfo) -> T:
        outcome, name = "failed", type(call).__name__.lower()
        with journal.request_context(request.id, call.options.tenant, call.options.name):
            try:
                result: T = await _BY_CALL[type(call)](self, call, request)
                outcome = "done"
                return result
            except RerouteError:
                outcome = "rerouted"
                raise
            except EvokeError as error:
                outcome = next((label for kind, label in _OUTCOMES.items() if isinstance(error, kind)), outcome)
                journal.log_event(outcome, f"{name}: {journal.describe_error(error)}")
                raise
            except Exception as error:
                _log.exception("%s failed", name)
                raise EvokeError(f"the engine failed: {type(error).__name__}: {error}") from error
            finally:
                self.tiers.counters.add(f"requests/{outcome}")

    async def settle_if_open(self, identity: Identity, session: SessionHandler) -> None:
        await LockSession(identity, _QUEUE_SECONDS)
        if self.open_sessions.sessions.get(identity) is not session:
            return
        if not await Offload(Lane.BULK, lambda: self.eraser.try_to_settle(session.durable)):
            self.open_sessions.close(identity)

    @asynccontextmanager
    async def _session(
        self,
        options: SessionOptions,
        request: RequestInfo,
        configures: bool = False,
        resent: ResentHistory | None = None,
        creates: bool = False,
    ) -> AsyncIterator[SessionHandler]:
        """Locks the session and opens it if need be. The options are applied on opening, or if `configures`.

        With `creates`, the session need not exist. If the request then fails, it leaves none behind.
        """
        identity = options.identity
        await LockSession(identity, _QUEUE_SECONDS)
        if request.has_cached_route:
            await self.open_sessions.confirm(identity, request.route_epoch)
        with self.open_sessions.using(identity, request.route_epoch) as opened:
            session = opened or await self._load(identity)
            if not session.transcript.setup and not (creates or configures):
                raise NotFoundError(f"there is no session {options.name!r}")
            try:
                if resent:
                    await history_sync.check_guess(session, resent, request)
                if configures or not opened:
                    await session.configure(options, request, resent)
                self.open_sessions.add(identity, session, request.route_epoch)
                yield session
            except Exception as error:
                if isinstance(error, _STORE_ERRORS) and not isinstance(error, StoreFullError):
                    self.open_sessions.close(identity)  # the log may now hold more than this engine knows
                elif creates and session.durable.was_begun_by(request.id):
                    await self.eraser.delete_unfinished(session.durable, isinstance(error, CancelledError))
                raise

    async def _open(self, call: calls.Open, request: RequestInfo) -> SessionInfo:
        async with self._session(call.options, request, configures=True) as session:
            if session.account.hot_tokens > session.budget_tokens:
                self.pool.release(session.account)
            session.account.peak_tokens = session.account.hot_tokens
            return session.info()

    async def _describe(self, call: calls.Describe, request: RequestInfo) -> SessionInfo:
        async with self._session(call.options, request) as session:
            return session.info()

    async def _list_files(self, call: calls.ListFiles, request: RequestInfo) -> dict[str, SourceFile]:
        async with self._session(call.options, request) as session:
            return await session.source_files()

    async def _add(self, call: calls.Add, request: RequestInfo) -> Added:
        async with self._session(call.options, request, creates=True) as session:
            added = await session.add(call.addition, request)
            await self.eraser.erase_removed(session)  # it may have replaced a source
            return added

    async def _remove(self, call: calls.Remove, request: RequestInfo) -> None:
        async with self._session(call.options, request) as session:
            await session.remove(call.source, request)
            await self.eraser.erase_removed(session)

    async def _recall(self, call: calls.Recall, request: RequestInfo) -> None:
        async with self._session(call.options, request) as session:
            await session.recall(call.source, request)

    async def _prefetch(self, call: calls.Prefetch, request: RequestInfo) -> None:
        async with self._session(call.options, request) as session:
            source = session.transcript.source(call.text_or_name)
            await session.prefetcher.hint((source and source.name) or call.text_or_name.rstrip())

    async def _pin(self, call: internal.Pin, request: RequestInfo) -> None:
        async with self._session(call.options, request) as session:
            await session.pin(call.source, call.pinned, request)

    async def _evict(self, call: internal.Evict, request: RequestInfo) -> int:
        async with self._session(call.options, request) as session:
            return self.pool.evict(session.account, await session.evictable_keys(call.source))

    async def _ask(self, call: calls.Ask, request: RequestInfo) -> Reply:
        async with self._session(call.options, request, creates=call.question.remember) as session:
            sampler = await prepared_sampler(self.model, call.question, session.template)
            return (await session.answer(call.question, sampler, request))[0]

    async def _chat(self, call: internal.Chat, request: RequestInfo) -> CountedReply:
        resent = await self._resent(call.history, call.question)
        # A bad schema or bias is refused before any of the history is prefilled, or any turn is removed.
        sampler = await prepared_sampler(self.model, call.question, resent.template, call.history)
        async with self._session(call.options, request, True, resent, creates=True) as session:
            return await history_sync.sync_and_answer(session, resent, sampler, self.storage, request)

    async def _count_tokens(self, call: internal.CountTokens, request: RequestInfo) -> int:
        resent = await self._resent(call.history, call.question)
        return await Offload(Lane.BULK, resent.count_tokens, abandonable=True)

    async def _attach(self, call: internal.Attach, request: RequestInfo) -> None:
        async with self._session(call.options, request) as session:
            await session.attach(call.key, call.attached, request)

    async def _read_attachment(self, call: internal.ReadAttachment, request: RequestInfo) -> Attachment | None:
        async with self._session(call.options, request) as session:
            return session.attachment(call.key)

    async def _read_attachments(self, call: internal.ReadAttachments, request: RequestInfo) -> list[bytes]:
        async with self._session(call.options, request) as session:
            found = map(session.transcript.attachments.get, call.keys)
            return [data for _, data in filter(None, found)]

    async def _delete_attachment(self, call: internal.DeleteAttachment, request: RequestInfo) -> None:
        async with self._session(call.options, request) as session:
            await self.eraser.delete_attachment(session, call.key, call.with_turns, request.id)

    async def _release(self, call: calls.Release, request: RequestInfo) -> None:
        identity = call.options.identity
        await LockSession(identity, _QUEUE_SECONDS)
        session = self.open_sessions.sessions.get(identity)
        self.open_sessions.close(identity)
        if session and session.durable.unsettled_at:
            await Offload(Lane.BULK, lambda: self.eraser.try_to_settle(session.durable))

    async def _settle(self, call: internal.Settle, request: RequestInfo) -> None:
        """It leaves the session's settings and spans as they are, whatever this engine's model is."""
        identity = call.options.identity
        await LockSession(identity, _QUEUE_SECONDS)
        if request.has_cached_route:
            await self.open_sessions.confirm(identity, request.route_epoch)
        with self.open_sessions.using(identity, request.route_epoch) as opened:
            session = opened or await self._load(identity)
            try:
                await Offload(Lane.BULK, lambda: self.eraser.settle(session.durable))
            except _STORE_ERRORS:
                self.open_sessions.close(identity)
                raise

    async def _delete(self, call: calls.Delete, request: RequestInfo) -> None:
        await self._erase(internal.Erase(call.options, keeps_kv=call.keeps_kv), request)

    async def _erase(self, call: internal.Erase, request: RequestInfo) -> set[bytes]:
        identity = call.options.identity
        await LockSession(identity, _QUEUE_SECONDS)
        if call.if_expired and not await Offload(Lane.STORE, lambda: self.storage.has_expired(*identity)):
            return set()
        if call.idle_seconds:
            used_at = await Offload(Lane.STORE, lambda: last_use(self.storage, *identity))
            if time.time() - used_at < call.idle_seconds:
                return set()
        with self.open_sessions.using(identity, request.route_epoch) as opened:
            self.open_sessions.close(identity)
        try:
            # These are two waits, so that a request cancelled in between erases no newer session of the same name.
            log = opened.durable.log if opened else await Offload(Lane.STORE, lambda: self.storage.open_log(*identity))
            return await self.eraser.delete(log, identity, call.keeps_kv)
        except DamagedError:
            await Offload(Lane.STORE, lambda: self.storage.erase_log(*identity))
            self.open_sessions.forget_trace(identity)
            return set()

    async def _list_turns(self, call: internal.ListTurns, request: RequestInfo) -> list[StoredTurns]:
        def read(name: str) -> StoredTurns:
            transcript = read_transcript(self.storage, call.options.tenant, name)
            return StoredTurns([turn.key for turn in turns_of(transcript)], transcript.owner, transcript.preamble_key)

        return [await Offload(Lane.STORE, functools.partial(read, name), abandonable=True) for name in call.sessions]

    async def _complete(self, call: calls.Complete, request: RequestInfo) -> CountedReply:
        options = call.options
        question = call.question
        raw = call.raw
        model, template, policy = self.model, self.model.template, make_policy(options.policy or DEFAULT_POLICY)
        size = len(raw.token_ids or question.text)
        message = await process_text(size, lambda: self._raw_message(question.text, raw.token_ids))
        sampler = await prepared_sampler(model, question, None)
        is_scored = raw.echo and question.logprobs is not None
        replying = ReplyOptions(sampler, prompt_tokens=message.tokens, scores_prompt=is_scored)
        max_tokens = message.tokens + question.max_tokens + BLOCK_TOKENS
        room = Reserve(Account(), min(budgets.resolve(options.budget, policy, 0, model), max_tokens), _QUEUE_SECONDS)
        space, transcript = model.key_space(options.tenant, options.codec or "raw"), Transcript()
        async with self.tiers.reserve(room, space, transcript, policy) as kv:
            try:
                index = SummaryIndex(self.encoding.embedding_width)
                catalog = Catalog(Standing(self.encoding.standing_topics))
                builder = PromptBuilder(template, transcript, index, catalog, policy, room.tokens, message)
                read = functools.partial(self.reader.read, kv)
                prompt = await raw_prompt(builder, transcript, index, read, is_scored)
                reply, _ = await run_turn(model, kv, builder, prompt, question, replying, request)
            finally:
                kv.lease.keep_only([])
        return CountedReply(reply, message.tokens, echo=message.text if raw.echo else None)

    async def _tokenize(self, call: internal.Tokenize, request: RequestInfo) -> list[tuple[int, int, int, bool]]:
        def describe() -> list[tuple[int, int, int, bool]]:
            framed = self.model.template.encode_raw(call.text, with_start=True)
            found = zip(framed.body.tolist(), framed.offsets.tolist(), strict=True)
            return [(id, start, end, self.model.template.is_special(id)) for id, (start, end) in found]

        return await process_text(len(call.text), describe)

    async def _detokenize(self, call: internal.Detokenize, request: RequestInfo) -> str:
        return await process_text(len(call.tokens), lambda: self.model.template.decode_prompt(list(call.tokens)))

    async def _read_segment(self, call: ReadSegment, request: RequestInfo) -> int:
        space = call.space
        segment = call.segment
        if space != self.model.key_space(space.tenant, space.codec):
            raise ModelError("this engine runs another model, or another dtype")
        room = Reserve(Account(), segment.window_tokens, _HELP_SECONDS)
        # An empty transcript keeps nothing hot.
        async with self.tiers.reserve(room, space, Transcript(), Policy()) as kv:
            await self.reader.read_segment(kv, segment, ReadProgress(None, 0))
        await kv.store.flush(kv.saved)
        return kv.stats.prefilled_tokens

    async def _resent(self, history: History, question: Question) -> ResentHistory:
        """Refuses what the chat template cannot write, before any session is changed."""

        def checked() -> ResentHistory:
            (resent := ResentHistory(self.model.template, history, question)).check_calls()
            return resent

        needs_template = history.template_options or any(message.calls for message in history.messages)
        return await Offload(Lane.CPU, checked, abandonable=True) if needs_template else checked()

    def _raw_message(self, text: str, ids: Sequence[int] | None) -> Message:
        template, vocabulary = self.model.template, self.model.decoder.shape.vocabulary
        if unknown := [id for id in ids or () if not 0 <= id < vocabulary]:
            raise InputError(f"the prompt has the token id {unknown[0]}, but ids go from 0 to {vocabulary - 1}")
        framed = template.decode_raw(ids) if ids else template.encode_raw(text, with_start=True)
        return MessageFactory(template, 0).message("prompt", framed.text, framed=framed)

    async def _load(self, identity: Identity) -> SessionHandler:
        quota = self.quotas_bytes.get(identity[0])
        durable = await Offload(Lane.STORE, lambda: DurableSession(self.storage, identity, self.encoding, quota))
        return SessionHandler(durable, self.model, self.tiers, self.reader, self.prefetcher)


_BY_CALL: dict[type[EngineCall[Any]], Callable[[Handlers, Any, RequestInfo], Coroutine[Any, Any, Any]]] = {
    calls.Open: Handlers._open,
    calls.Describe: Handlers._describe,
    calls.ListFiles: Handlers._list_files,
    calls.Add: Handlers._add,
    calls.Remove: Handlers._remove,
    calls.Recall: Handlers._recall,
    calls.Prefetch: Handlers._prefetch,
    calls.Ask: Handlers._ask,
    calls.Complete: Handlers._complete,
    calls.Release: Handlers._release,
    calls.Delete: Handlers._delete,
    internal.Pin: Handlers._pin,
    internal.Evict: Handlers._evict,
    internal.Erase: Handlers._erase,
    internal.Settle: Handlers._settle,
    internal.Chat: Handlers._chat,
    internal.CountTokens: Handlers._count_tokens,
    internal.ListTurns: Handlers._list_turns,
    internal.Attach: Handlers._attach,
    internal.ReadAttachment: Handlers._read_attachment,
    internal.ReadAttachments: Handlers._read_attachments,
    internal.DeleteAttachment: Handlers._delete_attachment,
    internal.Tokenize: Handlers._tokenize,
    internal.Detokenize: Handlers._detokenize,
    ReadSegment: Handlers._read_segment,
}
