"""The router: it keeps the fleet running, and says which engine serves a session. It stores nothing of its own."""

import logging
import threading
import uuid
from collections import Counter, OrderedDict

from evoke_dist.actors.fleet import Fleet
from evoke_dist.actors.protocol import Deployment, Route
from evoke_dist.errors import EvokeError
from evoke_dist.results import Progress, ServiceInfo
from evoke_dist.store import survey
from evoke_dist.store.pool import StorePool

_ROUND_SECONDS, _STARTING_ROUND_SECONDS = 1.0, 0.05
_REMEMBERED_ROUTES = 10_000
_log = logging.getLogger(__name__)


class Router:
    def __init__(self, deployment: Deployment) -> None:
        self._fleet = Fleet(deployment)
        self._pool = StorePool(self._fleet.roster)
        self._routes: OrderedDict[tuple[str, str], Route] = OrderedDict()
        self._routed = Counter[str]()  # sessions sent to each engine since it last reported its load
        self._lock, self._reconciling = threading.Lock(), threading.Lock()
        self._closing = threading.Event()
        threading.Thread(target=self._run, name="evoke-fleet", daemon=True).start()

    def readiness(self) -> Progress | EvokeError | None:
        """None once requests can be served; else what the service is waiting for, or why it cannot start."""
        stores, engines = ([m.state for m in members.values()] for members in (self._fleet.stores, self._fleet.engines))
        for states in (stores, engines):
            if states and all(state.error for state in states):
                return states[0].error
        if self._fleet.ready_engines() and self._fleet.roster.addresses:
            return None
        steps = (engine.state.progress for engine in self._fleet.engines.values())
        return next(filter(None, steps), Progress("Starting"))

    def route(self, tenant: str, name: str, avoid: str | None = None) -> Route | None:
        """The engine that has the session's hot blocks, else the least loaded. None while there is none."""
        engines = self._fleet.ready_engines()
        with self._lock:
            route = self._routes.pop((tenant, name), None)
            if route is None or route.engine_name not in engines or route.engine_name == avoid:
                if not engines:
                    return None
                seated = Counter(route.engine_name for route in self._routes.values())
                best = min(engines, key=lambda e: (e == avoid, engines[e].state.requests + self._routed[e], seated[e]))
                route = Route(best, engines[best].handle, uuid.uuid4().hex)
                self._routed[best] += 1
            self._routes[tenant, name] = route
            if len(self._routes) > _REMEMBERED_ROUTES:
                self._routes.popitem(last=False)
            return route

    def info(self) -> ServiceInfo:
        self._reconcile()
        engines = [engine.state.info for engine in self._fleet.ready_engines().values()]
        return ServiceInfo([engine for engine in engines if engine], survey.describe(self._pool.members))

    def sessions(self, tenant: str) -> list[str]:
        return sorted(header.log.name for header in survey.live_logs(self._pool.members) if header.log.tenant == tenant)

    def close(self) -> None:
        self._closing.set()
        with self._reconciling:
            self._fleet.close()

    def _run(self) -> None:
        while not self._closing.is_set():
            try:
                self._reconcile()
            except Exception:  # the next round may fare better
                _log.exception("the router could not reach its fleet")
            self._closing.wait(_ROUND_SECONDS if self.readiness() is None else _STARTING_ROUND_SECONDS)

    def _reconcile(self) -> None:
        with self._reconciling:
            if not self._closing.is_set():
                self._fleet.reconcile()
                self._pool.update(self._fleet.roster)
                self._routed = Counter()
