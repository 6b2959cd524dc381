"""An engine: one model on one device, its scheduler, and the sessions that are open on it."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from evoke_client.api import limits
from evoke_client.api.calls import EngineCall
from evoke_client.api.requests import CODECS
from evoke_client.api.results import Event, Progress
from evoke_client.background import RequestHandle
from evoke_client.errors import BusyError, UnavailableError
from evoke_dist.api import internal
from evoke_dist.context.standing import TOPICS
from evoke_dist.engine.erasing import Eraser, TellPeers
from evoke_dist.engine.executor.executor import Executor
from evoke_dist.engine.handlers import Handlers
from evoke_dist.engine.ingest.reader import DocumentReader
from evoke_dist.engine.ingest.sharing import Helper
from evoke_dist.engine.kv.block_store import BlockStore
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.kv.manager import Hybrid, KVTiers
from evoke_dist.engine.kv.sharded_pages import Follower, ShardedPages
from evoke_dist.engine.kv.write_behind import WriteBehindStore
from evoke_dist.engine.open_sessions import OpenSessions
from evoke_dist.engine.scheduler.batching import StepLimits
from evoke_dist.engine.scheduler.page_pool import PagePool
from evoke_dist.engine.scheduler.request import Request, RequestInfo
from evoke_dist.engine.scheduler.scheduler import Scheduler
from evoke_dist.engine.scheduler.workers import Workers
from evoke_dist.engine.session.durable import Encoding
from evoke_dist.model import hub
from evoke_dist.model.loading import Model
from evoke_dist.recall.embedder import DEFAULT_EMBEDDER, Embedder
from evoke_dist.recall.reranker import Reranker
from evoke_dist.store.interface import Storage
from evoke_dist.telemetry.counters import Counters
from evoke_dist.telemetry.machine import return_free_memory

T = TypeVar("T")

_STEP_LIMITS = {"cpu": StepLimits(256, 96), "cuda": StepLimits(512, 512, cheap_rows=64)}
_READING_DAY = datetime(2024, 7, 26)  # some templates write the date into the text that documents are read after
_CLOSE_SECONDS = 20.0
_SETTLE_SECONDS = 60.0  # a compaction costs the whole session, so removals are gathered for this long
_log = logging.getLogger(__name__)


class Engine:
    """Any thread may call `submit` and `close`."""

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
        self.model = model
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
        reader = DocumentReader(model.template.on(_READING_DAY), encoder.fingerprint, helpers)
        raw_bits = 8 * model.dtype.itemsize
        token_bytes = {codec: self.pages.token_bytes * (bits or raw_bits) // raw_bits for codec, bits in CODECS.items()}
        dialect, topics = f"{model.template.fingerprint} {encoder.fingerprint}", encoder(list(TOPICS), is_query=True)
        self._handlers = Handlers(
            model,
            storage,
            quotas_bytes or {},
            Encoding(dialect, encoder.width, token_bytes, topics.astype("float32")),
            reader,
            self.tiers,
            self.pool,
            self.store.prefetcher,
            self.open_sessions,
            self.eraser,
        )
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
        return self.start(self._handlers.run(call, request or RequestInfo()), emit)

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
        started, before = [], time.monotonic() - after_seconds
        for identity, session in self.open_sessions.sessions.copy().items():
            if (session.durable.unsettled_at or math.inf) <= before and not self._closed:
                session.durable.unsettled_at = time.monotonic()  # so that it is not started again while it waits
                started.append(self.start(self._handlers.settle_if_open(identity, session)))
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
