"""The router: it keeps the fleet running, and says which engine serves a session. It stores nothing itself."""

import contextlib
import logging
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import ray

from evoke_dist.actors.fleet import Fleet
from evoke_dist.actors.protocol import Deployment, Route
from evoke_dist.actors.service import Service
from evoke_dist.actors.upkeep import Upkeep
from evoke_dist.api.results import Progress, ServiceInfo
from evoke_dist.config import Settings
from evoke_dist.errors import EvokeError, ModelError, UnavailableError
from evoke_dist.jobs.board import JobBoard
from evoke_dist.serving.access import Access
from evoke_dist.store import survey
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry.journal import Journal

_ROUND_SECONDS, _STARTING_ROUND_SECONDS = 1.0, 0.05
_FALSE_STARTS = 5
_JOBS_PER_ENGINE = 2  # one computes while the other waits for a store, and a chat never queues behind more
_REMEMBERED_ROUTES = 10_000
_log = logging.getLogger(__name__)


class Router:
    def __init__(self, deployment: Deployment) -> None:
        from evoke_dist.actors.inspection import Inspection  # clients import this module too, and need none of that

        self._deployment, self._journal = deployment, Journal()
        self._node_id = str(ray.get_runtime_context().get_node_id())
        self.fleet, self.service = Fleet(deployment), Service(deployment.namespace, self)
        self._inspection = Inspection(self, deployment)
        self._pool = StorePool(self.fleet.roster)
        self._board = JobBoard(self._pool, self.service.call)
        self._board_loaded, self._loading = False, threading.Lock()
        self.upkeep = Upkeep(self.fleet, self._pool.members, deployment.settings, self._find_jobs)
        self._routes: OrderedDict[tuple[str, str], Route] = OrderedDict()
        self._routed = Counter[str]()  # sessions sent to each engine since it last reported its load
        self._lock, self._reconciling = threading.Lock(), threading.Lock()
        self._closing = threading.Event()
        for task in (self._reconcile, self.upkeep.step, self._tend_jobs):
            threading.Thread(target=self._repeat, args=(task,), name="evoke-router", daemon=True).start()

    def settings(self) -> Settings:
        return self._deployment.settings

    def access(self) -> Access:
        return self._deployment.access

    def readiness(self) -> Progress | EvokeError | None:
        """None once requests can be served; else what the service is waiting for, or why it cannot start."""
        stores, engines = ([m.state for m in members.values()] for members in (self.fleet.stores, self.fleet.engines))
        for states in (stores, engines):
            if states and all(state.error for state in states):
                return states[0].error
        members = self.fleet.engines.values()
        if members and all(engine.false_starts >= _FALSE_STARTS for engine in members):
            return ModelError("the engine keeps dying while it loads the model: it may be out of memory")
        if self.fleet.ready_engines() and self.fleet.roster.addresses:
            return None
        steps = (engine.state.progress for engine in self.fleet.engines.values())
        return next(filter(None, steps), Progress("Starting"))

    def route(self, tenant: str, name: str, avoid: str | None = None) -> Route | None:
        """The engine that has the session's hot blocks, else the least loaded. None while there is none."""
        engines = self.fleet.serving_engines()
        with self._lock:
            route = self._routes.pop((tenant, name), None)
            if route is None or route.engine not in engines or route.engine == avoid:
                if not engines:
                    return None
                seated = Counter(route.engine for route in self._routes.values())
                best = min(engines, key=lambda e: (e == avoid, engines[e].state.requests + self._routed[e], seated[e]))
                route = Route(best, uuid.uuid4().hex)
                self._routed[best] += 1
            self._routes[tenant, name] = route
            if len(self._routes) > _REMEMBERED_ROUTES:
                self._routes.popitem(last=False)
            return route

    def engine_of(self, tenant: str, name: str) -> str | None:
        route = self._routes.get((tenant, name))
        return route.engine if route else None

    def unroute(self, tenant: str, name: str) -> None:
        """The session has no hot blocks anywhere, so its next request may go to any engine."""
        with self._lock:
            self._routes.pop((tenant, name), None)

    def info(self) -> ServiceInfo:
        self._reconcile()
        engines = [engine.state.info for engine in self.fleet.ready_engines().values()]
        fleet = self.fleet
        errors = [(m.host, m.state.error) for m in fleet.engines.values()] + [
            (m.host, m.state.error) for m in fleet.stores.values()
        ]
        stores = survey.describe(self._pool.members)
        return ServiceInfo(
            engines=[engine for engine in engines if engine],
            stores=stores,
            absent_stores=sorted(fleet.roster.absent),
            whole=self.upkeep.whole
            and len(stores) == len(fleet.roster.addresses)  # one may have died since the last round
            and not fleet.roster.absent
            and fleet.membership.log_copies == min(fleet.roster.replicas, len(fleet.roster.serving)),
            errors=[f"{host}: {error}" for host, error in (*errors, ("the head", self._inspection.error)) if error],
            inspection_address=self._inspection.address,
        )

    def node_id(self) -> str:
        return self._node_id

    def inspection(self, method: str, *arguments: Any) -> Any:
        """Calls `listen`, `stop_listening` or `metrics`."""
        return getattr(self._inspection, method)(*arguments)

    def set_draining(self, store_id: str, draining: bool) -> None:
        with self._reconciling:
            self.fleet.set_draining(store_id, draining)
        self._reconcile()

    def roster(self) -> Roster:
        return self.fleet.roster

    def sessions(self, tenant: str) -> list[str]:
        return sorted(header.log.name for header in survey.live_logs(self._pool.members) if header.log.tenant == tenant)

    def jobs(self, method: str, *arguments: Any) -> Any:
        """Calls one of the job board's methods."""
        with self._loading:
            if not self._board_loaded:
                roster = self._pool.members.roster
                if not roster.addresses or len(roster.absent) >= roster.log_copies:
                    raise UnavailableError(f"the jobs cannot be listed while {len(roster.absent)} stores are absent")
                self._board.load()
                self._board_loaded = True
        return getattr(self._board, method)(*arguments)

    def forget_absent_stores(self) -> None:
        """Gives up whatever only they had."""
        self.fleet.settle(tuple(self.fleet.roster.serving), log_copies=1)
        self._reconcile()

    def close(self) -> None:
        self._board.close()
        self._closing.set()
        with self._reconciling:
            try:
                self._inspection.close()
                self._inspection.events.add(self.fleet.reconcile() + self._journal.take())
            finally:
                self.fleet.close()

    def _repeat(self, task: Callable[[], None]) -> None:
        while not self._closing.is_set():
            try:
                task()
            except Exception:  # the next round may fare better
                _log.exception("the router's %s failed", task.__name__)
            self._closing.wait(_STARTING_ROUND_SECONDS if isinstance(self.readiness(), Progress) else _ROUND_SECONDS)

    def _tend_jobs(self) -> None:
        self._board.tend(_JOBS_PER_ENGINE * len(self.fleet.serving_engines()))

    def _find_jobs(self) -> None:
        """A cluster resumes its jobs by itself. An embedded service does so only once it is asked about jobs."""
        if self._board_loaded:
            self._board.load()
        elif self._deployment.only_node is None:
            with contextlib.suppress(UnavailableError):
                self.jobs("statuses", "", [])

    def _reconcile(self) -> None:
        with self._reconciling:
            if not self._closing.is_set():
                entries = self.fleet.reconcile()
                self._pool.update(self.fleet.roster)
                self._inspection.tend(self._node_id, ready=self.readiness() is None)
                self._inspection.events.add(entries + self._journal.take())
                self._routed = Counter()
