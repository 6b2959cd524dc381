"""An engine: one model on one device, its scheduler, and the sessions that are open on it."""

import functools
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from evoke_client.api import calls, limits
from evoke_client.api.calls import EngineCall
from evoke_client.api.requests import CODECS, Identity, Question, SessionOptions, SourceFile
from evoke_client.api.results import Added, Attachment, CountedReply, Event, Progress, Reply, SessionInfo
from evoke_client.background import RequestHandle
from evoke_client.errors import (
    AccessError,
    BusyError,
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
from evoke_dist.context.standing import TOPICS, Standing
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine import budgets, history_sync
from evoke_dist.engine.erasing import Eraser, TellPeers
from evoke_dist.engine.executor.executor import Executor
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.raw_prompt import raw_prompt
from evoke_dist.engine.generate.reply import ReplyOptions
from evoke_dist.engine.generate.sampling import prepared_sampler
from evoke_dist.engine.generate.turn import run_turn
from evoke_dist.engine.ingest.progress import ReadProgress
from evoke_dist.engine.ingest.reader import DocumentReader
from evoke_dist.engine.ingest.sharing import Helper, ReadSegment
from evoke_dist.engine.kv.block_store import BlockStore
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.kv.manager import Hybrid, KVTiers
from evoke_dist.engine.kv.sharded_pages import Follower, ShardedPages
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.engine.open_sessions import OpenSessions
from evoke_dist.engine.scheduler.batching import StepLimits
from evoke_dist.engine.scheduler.needs import Lane, LockSession, Offload, Reserve, process_text
from evoke_dist.engine.scheduler.page_pool import Account, PagePool
from evoke_dist.engine.scheduler.request import Request, RequestInfo
from evoke_dist.engine.scheduler.scheduler import Scheduler
from evoke_dist.engine.scheduler.workers import Workers
from evoke_dist.engine.session.durable import DurableSession, Encoding
from evoke_dist.engine.session.message import MessageFactory
from evoke_dist.engine.session.resent_history import ResentHistory, last_use, read_transcript, turns_of
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.engine.session_handler import SessionHandler
from evoke_dist.model import hub
from evoke_dist.model.loading import Model
from evoke_dist.policies import DEFAULT_POLICY, Policy, make_policy
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.reranker import Reranker
from evoke_dist.store.interface import Storage
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Counters
from evoke_dist.telemetry.machine import return_free_memory

T = TypeVar("T")

_STEP_LIMITS = {"cpu": StepLimits(256, 96), "cuda": StepLimits(512, 512, cheap_rows=64)}
_READING_DAY = datetime(2024, 7, 26)  # some templates write the date into the text that documents are read after
_QUEUE_SECONDS = 3600.0
_HELP_SECONDS = 0.1  # a busy engine does not help
_CLOSE_SECONDS = 20.0
_SETTLE_SECONDS = 60.0  # a compaction costs the whole session, so removals are gathered for this long
_STORE_ERRORS = (StoreError, UnavailableError, AccessError)
_OUTCOMES = {
    CancelledError: "cancelled",
    InputError: "refused",
    StoreFullError: "refused",
    OtherConversationError: "rerouted",
}
_log = logging.getLogger(__name__)


class Engine:
    """Any thread may call `submit` and `close`. Each call has a handler, which runs on the scheduler."""

    def __init__(
        self,
        model: Model,
        storage: Storage,
        embedder: str | None = None,
        report: Callable[[Progress], None] = lambda _: None,
        prefetch_bytes: int = 256 << 20,
        helpers: Callable[[], Sequence[Helper]] = list,
        quotas_bytes: Mapping[str, int] | None = None,
        on_failure: Callable[[], None] = lambda: None,
        reranker: str | None = None,
        followers: Sequence[Follower] = (),
        draft_tokens: int = 0,
        tell_peers: TellPeers = lambda *_: True,
        replay_tokens: int = internal.REPLAY_TOKENS,
    ) -> None:
        """`helpers` lists the idle engines. `on_failure` is called if the device fails, which ends the engine."""

        def fetch(name: str) -> Path:
            return hub.fetch(name, lambda: report(Progress(f"Downloading {name}")))

        device, counters = model.decoder.kernels.device, Counters()
        encoder = Embedder(fetch(embedder or DEFAULT_EMBEDDER), device)
        cross_encoder = Reranker(fetch(reranker), device) if reranker else None
        self.model, self._storage, self._quotas_bytes = model, storage, quotas_bytes or {}
        self.pool, self.pages = (
            PagePool(model.hot_tokens, counters, model.most_requests),
            ShardedPages(model, followers) if followers else HotPages(model),
        )
        self.store = WriteBehindStore(storage, prefetch_bytes)
        self.executor, self._workers = Executor(model.decoder, self.pages, encoder, cross_encoder, followers), Workers()
        self.scheduler = Scheduler(self.pool, _STEP_LIMITS[device.type], self.executor.execute, self._workers.submit)
        chunk_tokens = _STEP_LIMITS[device.type].prefill_tokens
        hybrid = Hybrid(model.decoder, replay_tokens) if model.decoder.cache.state_numbers else None
        self.tiers = KVTiers(self.pages, BlockStore(self.store), counters, chunk_tokens, draft_tokens, hybrid)
        self.open_sessions = OpenSessions(self.pool)
        self.eraser = Eraser(self.store, self.tiers, self.pool, self.open_sessions, tell_peers)
        self._reader = DocumentReader(model.template.on(_READING_DAY), encoder.fingerprint, helpers)
        raw_bits = 8 * model.dtype.itemsize
        token_bytes = {codec: self.pages.token_bytes * (bits or raw_bits) // raw_bits for codec, bits in CODECS.items()}
        dialect, topics = f"{model.template.fingerprint} {encoder.fingerprint}", encoder(list(TOPICS), is_query=True)
        self._encoding = Encoding(dialect, encoder.width, token_bytes, topics.astype("float32"))
        self._closed = False
        self._loop = threading.Thread(target=self._run_loop, args=(on_failure,), name="evoke-scheduler", daemon=True)
        self._loop.start()
        return_free_memory()

    def submit(
        self, call: EngineCall[T], emit: Callable[[Event], None] = lambda _: None, request: RequestInfo | None = None
    ) -> RequestHandle[T]:
        """Starts a request, which can fail only with EvokeError. `emit` runs on the scheduler, so it must not block."""
        if len(self.scheduler.requests) >= limits.QUEUED_REQUESTS:
            raise BusyError(f"the engine has {limits.QUEUED_REQUESTS} requests, which is the limit: try again later")
        return self.start(self._run_call(call, request or RequestInfo()), emit)

    def start(
        self, coroutine: Coroutine[Any, Any, T], emit: Callable[[Event], None] = lambda _: None
    ) -> RequestHandle[T]:
        """Runs any coroutine on the scheduler."""
        if self._closed:
            coroutine.close()
            raise UnavailableError("the engine is closed")
        self.scheduler.submit(request := Request(coroutine, emit))
        return RequestHandle(request.future, functools.partial(self.scheduler.cancel, request))

    def settle_logs(self, after_seconds: float = _SETTLE_SECONDS) -> list[RequestHandle[None]]:
        """Starts to settle the open sessions whose logs have had removed text for this long. Call it regularly."""

        async def settle(identity: Identity, session: SessionHandler) -> None:
            await LockSession(identity, _QUEUE_SECONDS)
            if self.open_sessions.sessions.get(identity) is not session:
                return
            if not await Offload(Lane.BULK, lambda: self.eraser.try_to_settle(session.durable)):
                self.open_sessions.close(identity)

        started, before = [], time.monotonic() - after_seconds
        for identity, session in self.open_sessions.sessions.copy().items():
            if (session.durable.unsettled_at or math.inf) <= before and not self._closed:
                session.durable.unsettled_at = time.monotonic()  # so that it is not started again while it waits
                started.append(self.start(settle(identity, session)))
        return started

    def close(self) -> None:
        """Fails the requests in progress, sends the store the queued blocks, and takes removed text out of the logs."""
        self._closed, deadline = True, time.monotonic() + 3 * _CLOSE_SECONDS
        self.scheduler.close()
        self._loop.join(_CLOSE_SECONDS)
        self.store.close()
        self._workers.close()
        for session in self.open_sessions.sessions.copy().values():
            if time.monotonic() < deadline:
                self.eraser.try_to_settle(session.durable)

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
            return await history_sync.sync_and_answer(session, resent, sampler, self._storage, request)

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
        if call.if_expired and not await Offload(Lane.STORE, lambda: self._storage.has_expired(*identity)):
            return set()
        if call.idle_seconds:
            used_at = await Offload(Lane.STORE, lambda: last_use(self._storage, *identity))
            if time.time() - used_at < call.idle_seconds:
                return set()
        with self.open_sessions.using(identity, request.route_epoch) as opened:
            self.open_sessions.close(identity)
        try:
            # These are two waits, so that a request cancelled in between erases no newer session of the same name.
            log = opened.durable.log if opened else await Offload(Lane.STORE, lambda: self._storage.open_log(*identity))
            return await self.eraser.delete(log, identity, call.keeps_kv)
        except DamagedError:
            await Offload(Lane.STORE, lambda: self._storage.erase_log(*identity))
            self.open_sessions.forget_trace(identity)
            return set()

    async def _list_turns(self, call: internal.ListTurns, request: RequestInfo) -> list[StoredTurns]:
        def read(name: str) -> StoredTurns:
            transcript = read_transcript(self._storage, call.options.tenant, name)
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
                index = SummaryIndex(self._encoding.embedding_width)
                catalog = Catalog(Standing(self._encoding.standing_topics))
                builder = PromptBuilder(template, transcript, index, catalog, policy, room.tokens, message)
                read = functools.partial(self._reader.read, kv)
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
        async with self.tiers.reserve(
            room, space, Transcript(), Policy()
        ) as kv:  # an empty transcript keeps nothing hot
            await self._reader.read_segment(kv, segment, ReadProgress(None, 0))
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
        quota = self._quotas_bytes.get(identity[0])
        durable = await Offload(Lane.STORE, lambda: DurableSession(self._storage, identity, self._encoding, quota))
        return SessionHandler(durable, self.model, self.tiers, self._reader, self.store.prefetcher)

    async def _run_call(self, call: EngineCall[T], request: RequestInfo) -> T:
        outcome, name = "failed", type(call).__name__.lower()
        with journal.request_context(request.id, call.options.tenant, call.options.name):
            try:
                result: T = await _HANDLERS[type(call)](self, call, request)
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

    def _run_loop(self, on_failure: Callable[[], None]) -> None:
        try:
            self.scheduler.run()
        except Exception as error:
            _log.exception("the engine cannot go on")
            self._closed = True
            on_failure()
            for request in self.scheduler.requests.copy():
                request.future.set_exception(UnavailableError(f"the engine has stopped: {error}"))
                request.context.run(request.coroutine.close)


_HANDLERS: dict[type[EngineCall[Any]], Callable[[Engine, Any, RequestInfo], Coroutine[Any, Any, Any]]] = {
    calls.Open: Engine._open,
    calls.Describe: Engine._describe,
    calls.ListFiles: Engine._list_files,
    calls.Add: Engine._add,
    calls.Remove: Engine._remove,
    calls.Recall: Engine._recall,
    calls.Prefetch: Engine._prefetch,
    calls.Ask: Engine._ask,
    calls.Complete: Engine._complete,
    calls.Release: Engine._release,
    calls.Delete: Engine._delete,
    internal.Pin: Engine._pin,
    internal.Evict: Engine._evict,
    internal.Erase: Engine._erase,
    internal.Settle: Engine._settle,
    internal.Chat: Engine._chat,
    internal.CountTokens: Engine._count_tokens,
    internal.ListTurns: Engine._list_turns,
    internal.Attach: Engine._attach,
    internal.ReadAttachment: Engine._read_attachment,
    internal.ReadAttachments: Engine._read_attachments,
    internal.DeleteAttachment: Engine._delete_attachment,
    internal.Tokenize: Engine._tokenize,
    internal.Detokenize: Engine._detokenize,
    ReadSegment: Engine._read_segment,
}
