"""The router actor. It stores nothing itself: after a restart it learns everything from Ray and the stores."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import ray

from evoke_client.api import calls
from evoke_client.api.calls import Call, EngineCall
from evoke_client.api.requests import SessionOptions
from evoke_client.api.results import Progress, ServiceInfo
from evoke_client.background import RequestHandle, in_background
from evoke_client.errors import EvokeError, UnavailableError
from evoke_client.transport import Emit
from evoke_dist.actors import protocol
from evoke_dist.actors.engine_client import EngineClient
from evoke_dist.actors.protocol import Deployment
from evoke_dist.actors.remote import remote_method
from evoke_dist.actors.router.fleet import Fleet
from evoke_dist.actors.router.routing_table import RoutingTable
from evoke_dist.actors.router.scaler import Scaler
from evoke_dist.actors.router.upkeep import Upkeep
from evoke_dist.api import internal
from evoke_dist.jobs.board import JobBoard
from evoke_dist.jobs.records import JobKey
from evoke_dist.policies import check_policy
from evoke_dist.serving.access import KeysFile
from evoke_dist.store import survey
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry.counters import Counters
from evoke_dist.telemetry.journal import Entry, Journal
from evoke_dist.transport import store_pb2 as pb

T = TypeVar("T")

_ROUND_SECONDS, _STARTING_ROUND_SECONDS = 1.0, 0.1
_EXPIRY_SECONDS = 10.0
_JOBS_PER_ENGINE = 2  # one computes while the other waits for a store, and a chat never queues behind more
_log = logging.getLogger(__name__)


class Router:
    def __init__(self, deployment: Deployment) -> None:
        from evoke_dist.actors.router.inspection import ClusterView, Listeners  # slow, and clients import this module

        deployment.set_up_imports()
        self._deployment, self._journal, counters = deployment, Journal(), Counters()
        self._node_id = str(ray.get_runtime_context().get_node_id())
        self._keys = KeysFile(deployment.access, deployment.keys_path) if deployment.keys_path else None
        if self._keys:
            self._keys.reload()  # a restarted router is given the keys of the first start
        self._fleet = Fleet(deployment)
        self._routes, self._pool = RoutingTable(self._fleet.loads, counters), StorePool(self._fleet.roster)
        self._engines = EngineClient(deployment.namespace, self._answer)
        self._board = JobBoard(self._pool, self._submit, counters, deployment.access.quotas_bytes)
        self._board_loaded, self._loading = False, threading.Lock()
        self._is_recovering = False
        self._upkeep = Upkeep(self._fleet, self._pool.members, deployment.settings, counters, self._find_jobs)
        self._view = ClusterView(
            self._fleet,
            self._routes,
            self._submit,
            deployment.access,
            self._drain,
            self._upkeep,
            counters,
            self._delete_jobs,
            self._find_jobs,
            self._keys,
        )
        self._scaler = None if deployment.only_node else Scaler(self._fleet, deployment.settings)
        self._listeners = Listeners(self._view, self._fleet, deployment)
        self._reconciling, self._closing = threading.Lock(), threading.Event()
        self._handlers = self._handler_table()
        self._expire_at = 0.0
        for task in (self._reconcile, self._upkeep.step, self._tend_jobs, self._view.finish_erasures, self._expire):
            threading.Thread(target=self._repeat, args=(task,), name="evoke-router", daemon=True).start()

    @remote_method
    def run(self, call: Call[Any]) -> Any:
        return self._handlers[type(call)](call)

    @remote_method
    def close(self) -> None:
        self._board.close()
        try:
            self._view.finish_erasures(at_once=True)
        except Exception:  # the stores must still close, and the next start goes on with it
            _log.exception("the erasures were not finished")
        self._closing.set()
        with self._reconciling:
            try:
                self._listeners.close()
                if self._scaler:
                    self._scaler.close()
                self._listeners.events.add(self._fleet.reconcile() + self._journal.take())
            finally:
                self._fleet.close()

    def _handler_table(self) -> dict[type[Call[Any]], Callable[[Any], Any]]:
        def job(call: calls.UploadPiece | calls.ReadResults | calls.CancelJob | calls.DeleteJob) -> JobKey:
            return JobKey(call.tenant, call.id)

        members = self._pool.members
        return {
            calls.DescribeService: lambda _: self._info(),
            calls.ListSessions: lambda call: self._session_names(call.tenant),
            calls.HasSession: lambda call: survey.has_log(members, pb.LogName(tenant=call.tenant, name=call.name)),
            calls.CheckPolicy: lambda call: check_policy(call.policy),
            calls.ListJobs: lambda call: self._jobs().statuses(call.tenant, call.ids),
            calls.UploadPiece: lambda call: self._jobs().upload(job(call), call.number, call.document, call.text),
            calls.SubmitJob: lambda call: self._jobs().submit(call.spec),
            calls.ReadResults: lambda call: self._jobs().results(job(call)),
            calls.CancelJob: lambda call: self._jobs().cancel(job(call)),
            calls.DeleteJob: lambda call: self._jobs().delete(job(call)),
            internal.Readiness: lambda _: self._fleet.readiness(),
            internal.CheckHealth: lambda _: self._fleet.health(),
            internal.FoundSessions: lambda call: self._found_sessions(call.tenant),
            internal.Metrics: lambda _: self._view.metrics(),
            internal.ListStores: lambda _: self._stores(),
            internal.RoutedSessions: lambda call: self._routes.sessions_in(call.tenant, call.folder),
            protocol.FindRoute: lambda call: self._routes.route(call.session, call.avoid, call.prefix),
            protocol.DropRoute: lambda call: self._routes.unroute(call.session),
            protocol.ReportAbandoned: lambda call: self._routes.record_abandoned(
                call.session, call.request_id, call.cause
            ),
            protocol.RecordEvents: lambda call: self._record_events(call.entries),
            protocol.GetDeployment: lambda _: dataclasses.replace(self._deployment, hub_token=None),
            protocol.GetNodeId: lambda _: self._node_id,
            protocol.Listen: lambda call: self._listeners.listen(call.host, call.port),
            protocol.StopListening: lambda call: self._listeners.stop_listening(call.address),
            protocol.ForgetAbsentStores: lambda _: self._forget_absent_stores(),
        }

    async def _answer(self, call: Call[T]) -> T:
        """For the routing of the router's own calls, which never blocks."""
        return cast(T, self._handlers[type(call)](call))

    def _submit(self, call: Call[T], emit: Emit | None = None, request_id: str | None = None) -> RequestHandle[T]:
        assert isinstance(call, EngineCall)
        return in_background(self._engines.run(call, emit, request_id))

    def _record_events(self, entries: list[Entry]) -> None:
        with self._reconciling:
            self._listeners.events.add(entries)

    def _session_names(self, tenant: str) -> list[str]:
        roster = self._fleet.roster
        if roster.hides_logs(roster.addresses):
            raise UnavailableError(f"the sessions cannot be listed while {len(roster.absent)} stores are absent")
        return self._found_sessions(tenant)

    def _found_sessions(self, tenant: str) -> list[str]:
        if shipper := self._fleet.shipper:
            return shipper.session_names(tenant)
        return survey.session_names(self._pool.members, tenant)

    def _stores(self) -> internal.Stores:
        roster = self._fleet.roster
        return internal.Stores({id: roster.addresses[id] for id in roster.serving}, roster.replicas, roster.secret)

    def _info(self) -> ServiceInfo:
        self._reconcile()
        fleet, stores = self._fleet, survey.describe(self._pool.members)
        errors: list[tuple[str, object]] = [(member.host, member.error) for member in fleet.engines.values()]
        errors += [(member.host, member.error) for member in fleet.stores.values()]
        errors += [(member.host, member.error) for member in fleet.http_replicas.values()]
        errors += [("the head", error) for error in (self._listeners.error, *self._view.errors())]
        serving = [each.state for each in fleet.http_replicas.values() if each.answering and each.state.url]
        return ServiceInfo(
            engines=[engine.state.info for engine in fleet.ready_engines().values() if engine.state.info],
            stores=stores,
            absent_stores=sorted(fleet.roster.absent),
            whole=self._upkeep.whole
            and len(stores) == len(fleet.roster.addresses)  # one may have died since the last round
            and not fleet.roster.absent
            and fleet.roster.settled == set(fleet.roster.serving)
            and fleet.membership.log_copies == min(fleet.roster.replicas, len(fleet.roster.serving)),
            errors=[f"{host}: {error}" for host, error in errors if error],
            inspection_address=self._listeners.address,
            http_urls=[each.url.replace("//0.0.0.0:", f"//{each.node_address}:") for each in serving],
            new_name_suffix=fleet.roster.new_name_suffix,
        )

    def _forget_absent_stores(self) -> None:
        self._fleet.forget_absent()
        self._reconcile()

    def _jobs(self) -> JobBoard:
        """The job board, which is loaded from the stores on first use."""
        with self._loading:
            if not self._board_loaded:
                self._view.require_recovered(lambda log: "/" in log.tenant)
                roster = self._pool.members.roster
                if not roster.addresses or len(roster.absent) >= roster.log_copies:
                    raise UnavailableError(f"the jobs cannot be listed while {len(roster.absent)} stores are absent")
                self._board.load()
                self._board_loaded = True
        return self._board

    def _delete_jobs(self, tenant: str) -> int:
        return self._jobs().delete_all(tenant)

    def _drain(self, store_id: str, draining: bool) -> None:
        with self._reconciling:
            self._fleet.set_draining(store_id, draining)
        self._reconcile()

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._closing.is_set():
            try:
                task()
            except Exception:  # the next round tries again
                _log.exception("the router's %s failed", task.__name__)
            is_starting = isinstance(self._fleet.readiness(), Progress)
            self._closing.wait(_STARTING_ROUND_SECONDS if is_starting else _ROUND_SECONDS)

    def _tend_jobs(self) -> None:
        was_recovering = self._is_recovering
        self._is_recovering = self._fleet.roster.is_recovering
        if was_recovering and not self._is_recovering:
            self._find_jobs()
        self._board.tend(_JOBS_PER_ENGINE * len(self._fleet.serving_engines()))

    def _expire(self) -> None:
        """Erases the sessions whose time to live has run out."""
        if time.monotonic() < self._expire_at or not self._fleet.health().opens_named_sessions:
            return
        self._expire_at = time.monotonic() + _EXPIRY_SECONDS
        for log in survey.expired_logs(self._pool.members, time.time()):
            if self._closing.is_set():
                return
            try:
                self._submit(internal.Erase(SessionOptions(log.name, tenant=log.tenant), if_expired=True)).result()
            except EvokeError as error:
                _log.warning("the expired session %s was not erased yet: %s", log.name, error)

    def _find_jobs(self) -> None:
        """A cluster resumes its jobs by itself. An embedded service does so only once it is asked about jobs."""
        if self._board_loaded:
            self._board.load()
        elif self._deployment.only_node is None:
            with contextlib.suppress(UnavailableError):
                self._jobs()

    def _reconcile(self) -> None:
        with self._reconciling:
            if not self._closing.is_set():
                if self._keys:
                    self._keys.reload()
                entries = self._fleet.reconcile()
                self._pool.update(self._fleet.roster)
                self._listeners.tend(self._node_id)
                self._listeners.events.add(entries + self._journal.take())
                self._routes.new_sessions.clear()
                if self._scaler:
                    self._scaler.step(self._upkeep.whole)
