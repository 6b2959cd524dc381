"""An engine as a Ray actor. It answers at once, and loads its model in the background."""

import asyncio
import dataclasses
import functools
import gc
import logging
import os
import threading
import uuid
from concurrent.futures import Future
from typing import TYPE_CHECKING

from evoke_client.api.calls import EngineCall
from evoke_client.api.requests import CODECS, Identity
from evoke_client.api.results import EngineInfo, Progress, SessionSnapshot
from evoke_client.background import in_background
from evoke_client.errors import BusyError, EvokeError, ModelError, RerouteError, UnavailableError
from evoke_dist.actors.engine_connection import EngineConnections
from evoke_dist.actors.mailboxes import Mailboxes
from evoke_dist.actors.protocol import Attempt, ClusterNews, Deployment, EngineState, Route, Update
from evoke_dist.actors.ranks import Leader, load_rank, prepare_process
from evoke_dist.actors.remote import RemoteActor, remote_method
from evoke_dist.actors.watchdog import restart_if_stuck
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.scheduler.request import RequestInfo, State
from evoke_dist.store.members import Roster
from evoke_dist.store.objects import bucket
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry import journal

if TYPE_CHECKING:
    from evoke_dist.engine.inspector import EngineInspector

_FORGET_SECONDS = 3.0
_log = logging.getLogger(__name__)


class EngineActor:
    def __init__(self, deployment: Deployment) -> None:
        deployment.set_up_imports()
        self._deployment = deployment
        self._settings, self._quotas_bytes = deployment.settings, deployment.access.quotas_bytes
        self._journal = journal.Journal()
        self._stores = StorePool(Roster({}), self._settings.transport)
        self._peers = EngineConnections(deployment.namespace)
        self._peer_actors: dict[str, RemoteActor[EngineActor]] = {}
        self._news, self._excess = ClusterNews(Roster({}), None, [], [], False, 0), 0
        self._mailboxes = Mailboxes()
        self._inspector: EngineInspector | None = None  # once the engine is ready
        self._state = EngineState(progress=Progress("Starting the engine"))
        threading.Thread(target=self._load, name="evoke-load", daemon=True).start()

    @remote_method
    async def sync(self, news: ClusterNews) -> EngineState:
        """The router calls this every second, to tell the engine about the cluster and to hear its state."""
        restart_if_stuck()
        self._stores.update(news.roster, news.local_store)
        self._news, self._excess = news, news.excess
        self._mailboxes.drop_abandoned()
        state = self._state
        if self._inspector:
            (engine := self._inspector.engine).settle_logs()
            requests = engine.scheduler.requests.copy()
            load = sum(request.state is not State.WAITING_FOR_SESSION for request in requests)
            state = EngineState(self._inspector.info(), requests=len(requests), load=load)
        return dataclasses.replace(state, entries=self._journal.take())

    @remote_method
    async def start(self, attempt: Attempt, polls: bool) -> dict[str, Update]:
        engine, route, options = self._ready().engine, attempt.route, attempt.call.options
        may_move = self._excess > 0 and (options.tenant, options.name) not in engine.open_sessions.busy
        if route.is_cached and (self._news.is_draining or may_move):
            self._excess -= 1
            return {attempt.id: Update(done=True, error=RerouteError("the engine is busy or draining"), is_shed=True)}
        request = RequestInfo(attempt.request_id, route.epoch, route.is_cached)
        try:
            if output := self._mailboxes.expect(attempt):
                output.follow(engine.submit(attempt.call, output.emit, request))
        except BusyError as error:
            return {attempt.id: Update(done=True, error=error)}
        return await self._mailboxes.poll(attempt.mailbox, []) if polls else {}

    @remote_method
    async def poll(self, mailbox: str, started: list[str]) -> dict[str, Update]:
        return await self._mailboxes.poll(mailbox, started)

    @remote_method
    async def cancel(self, mailbox: str, attempt_id: str) -> None:
        await self._mailboxes.cancel(mailbox, attempt_id)

    @remote_method
    async def info(self) -> EngineInfo:
        info = self._ready().info()
        return dataclasses.replace(info, counters=info.counters | bucket.REQUESTS.counts())

    @remote_method
    async def snapshots(self, sessions: list[Identity]) -> dict[Identity, SessionSnapshot]:
        return await asyncio.to_thread(self._ready().snapshots, sessions)

    @remote_method
    async def forget(self, session: Identity, keys: list[BlockKey]) -> bool:
        return not self._inspector or await asyncio.to_thread(self._inspector.forget, session, keys)

    @remote_method
    async def forget_stale(self) -> bool:
        return not self._inspector or await asyncio.to_thread(self._inspector.forget_stale)

    @remote_method
    async def keys_in_use(self) -> list[BlockKey]:
        return await asyncio.to_thread(self._ready().keys_in_use)

    @remote_method
    async def key_prefixes(self, tenants: list[str]) -> dict[bytes, str]:
        model = self._ready().engine.model
        return {model.key_space(tenant, codec).key_prefix: tenant for tenant in tenants for codec in CODECS}

    @remote_method
    async def close(self) -> None:
        if self._inspector:
            await asyncio.to_thread(self._inspector.engine.close)

    def _ready(self) -> "EngineInspector":
        if self._inspector is None:
            raise UnavailableError("the engine is restarting")
        return self._inspector

    def _ask_peer(self, peer: str, call: EngineCall[int]) -> Future[int]:
        async def read() -> int:
            if (last := await self._peers.to(peer).attempt(Route(peer, ""), call, uuid.uuid4().hex, None)).error:
                raise last.error
            return int(last.result)

        return in_background(read()).future

    def _tell_peers(self, session: Identity, keys: list[BlockKey]) -> bool:
        async def tell(name: str) -> bool:
            peer = self._peer_actors.setdefault(name, RemoteActor(name, self._deployment.namespace))
            try:
                return await peer.call_async(lambda engine: engine.forget.remote(session, keys), _FORGET_SECONDS)
            except EvokeError:
                return False

        async def tell_all() -> bool:
            peers = self._news.peers
            for gone in self._peer_actors.keys() - peers:
                del self._peer_actors[gone]
            return all(await asyncio.gather(*map(tell, peers)))

        return in_background(tell_all()).result()

    def _load(self) -> None:
        settings, threads = self._settings, prepare_process(self._deployment)

        def lose_rank(error: EvokeError | None) -> None:
            if error is None:
                os._exit(1)  # Ray starts this actor again, and it starts new ranks
            self._state = EngineState(error=error)

        def report(progress: Progress) -> None:
            self._state = EngineState(progress=progress)

        gc.disable()  # collections during these imports would take a second, and find nothing
        try:
            # These are imported here because clients import this module too, and torch takes seconds to import.
            from evoke_dist.model import hub

            if settings.model:
                hub.read_config(
                    settings.model, settings.revision
                )  # so that a mistyped name is reported without that wait

            import torch

            from evoke_dist.engine.engine import Engine
            from evoke_dist.engine.inspector import EngineInspector
            from evoke_dist.model.parallel import Rank

            gc.freeze()
            gc.enable()
            torch.set_num_threads(threads)
            self._leader = Leader(self._deployment, lose_rank)
            model = load_rank(settings, report, Rank(0, settings.tensor_parallel_size, self._leader.join), None)
            engine = Engine(
                model if settings.model_sampling else dataclasses.replace(model, sampling_defaults={}),
                self._stores,
                settings.embedder,
                report,
                settings.prefetch_bytes,
                helpers=lambda: [functools.partial(self._ask_peer, peer) for peer in self._news.idle_peers],
                quotas_bytes=self._quotas_bytes,
                on_failure=lambda: os._exit(1),  # only a new process gets a new CUDA context, and Ray starts one
                reranker=settings.reranker,
                followers=self._leader.followers,
                draft_tokens=settings.draft_tokens,
                tell_peers=self._tell_peers,
                replay_tokens=settings.replay_tokens,
            )
            self._inspector = EngineInspector(engine)
        except EvokeError as error:
            self._state = EngineState(error=error)
        except BaseException as error:  # even SystemExit, which would end this thread in silence
            _log.exception("the engine did not start")
            self._state = EngineState(error=ModelError(f"the engine did not start: {type(error).__name__}: {error}"))
        gc.freeze()  # so that later collections, which pause every stream, skip all that is loaded now
