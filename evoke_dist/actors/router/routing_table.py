"""Chooses an engine for each session, by where its hot blocks or those of its prefix are, and by the engines' loads."""

import itertools
import logging
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from evoke_client.api.requests import Identity
from evoke_dist.actors.protocol import Route
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Counters

_MAX_ROUTES = 100_000
_PREFIX_WORTH = 2  # a hot prefix makes up for this many more running requests
_LISTED_SESSIONS = 8
_log = logging.getLogger(__name__)


class RoutingTable:
    def __init__(self, loads: Callable[[], Mapping[str, int]], counters: Counters) -> None:
        """`loads` gives the running requests of each engine that may get work."""
        self._loads, self._counters, self._lock = loads, counters, threading.Lock()
        self._routes: dict[Identity, Route] = {}  # the least recently used first
        self._prefixes: dict[tuple[str, bytes], str] = {}  # the engine that saw each last, likewise
        self._routed = Counter[str]()  # by engine
        self._folders = defaultdict[Identity, dict[str, None]](dict)  # the sessions' names, by their part up to a slash
        self.new_sessions = Counter[str]()  # sent to each engine since it last reported its load

    def route(self, session: Identity, avoid: str | None, prefix: bytes | None = None) -> Route | None:
        """The session's engine, or else the best one. Returns None while no engine is running."""
        loads = self._loads()
        with self._lock:
            route = self._remove(session)
            if route is None or route.engine not in loads or route.engine == avoid:
                if not loads:
                    return None
                has_prefix = self._prefixes.pop((session[0], prefix or b""), None)

                def cost(name: str) -> tuple[bool, int, int]:
                    load = loads[name] + self.new_sessions[name] - _PREFIX_WORTH * (name == has_prefix)
                    return name == avoid, load, self._routed[name]

                route = Route(min(loads, key=cost), uuid.uuid4().hex)
                self.new_sessions[route.engine] += 1
                if prefix:
                    self._prefixes[session[0], prefix] = route.engine
            self._add(session, route)
            return route

    def unroute(self, session: Identity) -> None:
        """The session has no hot blocks left, so its next request may go to any engine."""
        with self._lock:
            self._remove(session)

    def engine_of(self, session: Identity) -> str | None:
        return route.engine if (route := self._routes.get(session)) else None

    def sessions_in(self, tenant: str, folder: str) -> list[str]:
        with self._lock:
            return list(itertools.islice(reversed(self._folders.get((tenant, folder), {})), _LISTED_SESSIONS))

    def record_abandoned(self, session: Identity, request_id: str, cause: str) -> None:
        self._counters.add("requests/abandoned")
        with journal.request_context(request_id, *session):
            _log.warning("a request was abandoned: %s", cause)

    def _add(self, session: Identity, route: Route) -> None:
        self._routes[session] = route
        self._routed[route.engine] += 1
        self._folders[_folder(session)][session[1]] = None
        if len(self._routes) > _MAX_ROUTES:
            self._remove(next(iter(self._routes)))
        if len(self._prefixes) > _MAX_ROUTES:
            del self._prefixes[next(iter(self._prefixes))]

    def _remove(self, session: Identity) -> Route | None:
        if route := self._routes.pop(session, None):
            self._routed[route.engine] -= 1
            del self._folders[folder := _folder(session)][session[1]]
            if not self._folders[folder]:
                del self._folders[folder]
        return route


def _folder(session: Identity) -> Identity:
    return session[0], session[1].rpartition("/")[0]
