"""The router actor. It stores nothing itself: after a restart it learns everything from Ray and the stores."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import ray

from evoke_dist.actors.engine_client import EngineClient
from evoke_dist.actors.protocol import Deployment, Route
from evoke_dist.actors.remote import remote_method
from evoke_dist.actors.router.fleet import Fleet
from evoke_dist.actors.router.routing_table import RoutingTable
from evoke_dist.actors.router.scaler import Scaler
from evoke_dist.actors.router.upkeep import Upkeep
from evoke_dist.api.requests import Identity
from evoke_dist.api.results import Progress, ServiceInfo
from evoke_dist.config import Settings
from evoke_dist.errors import EvokeError, UnavailableError
from evoke_dist.jobs.board import JobBoard
from evoke_dist.jobs.records import JobKey
from evoke_dist.jobs.spec import JobSpec, JobStatus
from evoke_dist.serving.access import Access
from evoke_dist.store import survey
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry.counters import Counters
from evoke_dist.telemetry.journal import Entry, Journal
from evoke_dist.transport import store_pb2 as pb

_ROUND_SECONDS, _STARTING_ROUND_SECONDS = 1.0, 0.1
_JOBS_PER_ENGINE = 2  # one computes while the other waits for a store, and a chat never queues behind more
_log = logging.getLogger(__name__)


class Router:
    def __init__(self, deployment: Deployment) -> None:
        from evoke_dist.actors.router.inspection import ClusterView, Listeners  # slow, and clients import this module

        deployment.set_up_imports()
        self._deployment, self._journal, counters = deployment, Journal(), Counters()
        self._node_id = str(ray.get_runtime_context().get_node_id())
        self._fleet = Fleet(deployment)
        self._routes, self._pool = RoutingTable(self._fleet.loads, counters), StorePool(self._fleet.roster)
        engines = EngineClient(deployment.namespace, self._routes)
        self._board = JobBoard(self._pool, engines.submit, counters)
        self._board_loaded, self._loading = False, threading.Lock()
        self._upkeep = Upkeep(self._fleet, self._pool.members, deployment.settings, counters, self._find_jobs)
        self._view = ClusterView(
            self._fleet,
            self._routes,
            engines,
            deployment.access,
            self._drain,
            self._upkeep,
            counters,
            self._delete_jobs,
        )
        self._scaler = None if deployment.only_node else Scaler(self._fleet, deployment.settings)
        self._listeners = Listeners(self._view, self._fleet, deployment)
        self._reconciling, self._closing = threading.Lock(), threading.Event()
        for task in (self._reconcile, self._upkeep.step, self._tend_jobs, self._view.finish_erasures):
            threading.Thread(target=self._repeat, args=(task,), name="evoke-router", daemon=True).start()

    @remote_method
    def settings(self) -> Settings:
        return self._deployment.settings

    @remote_method
    def access(self) -> Access:
        return self._deployment.access

    @remote_method
    def node_id(self) -> str:
        return self._node_id

    @remote_method
    def readiness(self) -> Progress | EvokeError | None:
        return self._fleet.readiness()

    @remote_method
    def roster(self) -> Roster:
        return self._fleet.roster

    @remote_method
    def route(self, session: Identity, avoid: str | None, prefix: bytes | None) -> Route | None:
        return self._routes.route(session, avoid, prefix)

    @remote_method
    def unroute(self, session: Identity) -> None:
        self._routes.unroute(session)

    @remote_method
    def record_abandoned(self, session: Identity, request_id: str, cause: str) -> None:
        self._routes.record_abandoned(session, request_id, cause)

    @remote_method
    def record_events(self, entries: list[Entry]) -> None:
        with self._reconciling:
            self._listeners.events.add(entries)

    @remote_method
    def sessions(self, tenant: str) -> list[str]:
        return survey.session_names(self._pool.members, tenant)

    @remote_method
    def has_session(self, tenant: str, name: str) -> bool:
        return survey.has_log(self._pool.members, pb.LogName(tenant=tenant, name=name))

    @remote_method
    def routed_sessions(self, tenant: str, folder: str) -> list[str]:
        return self._routes.sessions_in(tenant, folder)

    @remote_method
    def info(self) -> ServiceInfo:
        self._reconcile()
        fleet, stores = self._fleet, survey.describe(self._pool.members)
        errors: list[tuple[str, object]] = [(member.host, member.error) for member in fleet.engines.values()]
        errors += [(member.host, member.error) for member in fleet.stores.values()]
        errors += [(member.host, member.error) for member in fleet.http_replicas.values()]
        errors += [("the head", error) for error in (self._listeners.error, *self._view.errors())]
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
            http_urls=[each.state.url for each in fleet.http_replicas.values() if each.answering and each.state.url],
        )

    @remote_method
    def metrics(self) -> bytes:
        return self._view.metrics()

    @remote_method
    def listen(self, host: str, port: int) -> str:
        """Serves inspection at this address too."""
        return self._listeners.listen(host, port)

    @remote_method
    def stop_listening(self, address: str) -> None:
        self._listeners.stop_listening(address)

    @remote_method
    def upload_job_piece(self, job: JobKey, number: int, document: int, piece: str) -> None:
        self._jobs().upload(job, number, document, piece)

    @remote_method
    def submit_job(self, spec: JobSpec) -> None:
        self._jobs().submit(spec)

    @remote_method
    def job_statuses(self, tenant: str, ids: list[str] | None) -> list[JobStatus]:
        return self._jobs().statuses(tenant, ids)

    @remote_method
    def job_results(self, job: JobKey) -> list[dict[str, Any]]:
        return self._jobs().results(job)

    @remote_method
    def cancel_job(self, job: JobKey) -> None:
        self._jobs().cancel(job)

    @remote_method
    def delete_job(self, job: JobKey) -> None:
        self._jobs().delete(job)

    @remote_method
    def forget_absent_stores(self) -> None:
        """Stops waiting for the absent stores. Data that only they had is lost."""
        self._fleet.forget_absent()
        self._reconcile()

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

    def _jobs(self) -> JobBoard:
        """The job board, which is loaded from the stores on first use."""
        with self._loading:
            if not self._board_loaded:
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
        self._board.tend(_JOBS_PER_ENGINE * len(self._fleet.serving_engines()))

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
                entries = self._fleet.reconcile()
                self._pool.update(self._fleet.roster)
                self._listeners.tend(self._node_id)
                self._listeners.events.add(entries + self._journal.take())
                self._routes.new_sessions.clear()
                if self._scaler:
                    self._scaler.step(self._upkeep.whole)
