"""Remembers which engine has each session's hot blocks."""

import logging
import threading
import uuid
from collections import Counter

from evoke_dist.actors.protocol import Route
from evoke_dist.actors.router.fleet import Fleet
from evoke_dist.api.requests import Identity
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Counters

_MAX_ROUTES = 10_000
_log = logging.getLogger(__name__)


class RoutingTable:
    def __init__(self, fleet: Fleet, counters: Counters) -> None:
        self._fleet, self._counters, self._lock = fleet, counters, threading.Lock()
        self._routes: dict[Identity, Route] = {}  # the least recently used first
        self.new_sessions = Counter[str]()  # sent to each engine since it last reported its load

    def route(self, session: Identity, avoid: str | None) -> Route | None:
        """The session's engine, or else the least loaded one. Returns None while no engine is running."""
        engines = self._fleet.serving_engines()
        with self._lock:
            route = self._routes.pop(session, None)
            if route is None or route.engine not in engines or route.engine == avoid:
                if not engines:
                    return None
                routed, new = Counter(route.engine for route in self._routes.values()), self.new_sessions
                best = min(engines, key=lambda e: (e == avoid, engines[e].state.requests + new[e], routed[e]))
                route = Route(best, uuid.uuid4().hex)
                new[best] += 1
            self._routes[session] = route
            if len(self._routes) > _MAX_ROUTES:
                del self._routes[next(iter(self._routes))]
            return route

    def unroute(self, session: Identity) -> None:
        """The session has no hot blocks left, so its next request may go to any engine."""
        with self._lock:
            self._routes.pop(session, None)

    def engine_of(self, session: Identity) -> str | None:
        return route.engine if (route := self._routes.get(session)) else None

    def record_abandoned(self, session: Identity, request_id: str, cause: str) -> None:
        self._counters.add("requests/abandoned")
        with journal.request_context(request_id, *session):
            _log.warning("a request was abandoned: %s", cause)

    async def find_route(self, session: Identity, avoid: str | None) -> Route | None:
        return self.route(session, avoid)

    async def drop_route(self, session: Identity) -> None:
        self.unroute(session)

    async def report_abandoned(self, session: Identity, request_id: str, cause: str) -> None:
        self.record_abandoned(session, request_id, cause)
