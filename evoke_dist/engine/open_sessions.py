"""The sessions that are open on an engine. Only the scheduler's thread changes them."""

from collections.abc import Iterator
from contextlib import contextmanager

from evoke_client.api.requests import Identity
from evoke_client.errors import RerouteError
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.scheduler.page_pool import PagePool
from evoke_dist.engine.session.traces import Trace
from evoke_dist.engine.session_handler import SessionHandler

_MAX_SESSIONS = 256  # beyond this, the least recently used is closed; it is opened again from its log
_MAX_TRACES = 1024


class OpenSessions:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._route_epochs: dict[Identity, str] = {}
        self._in_use: set[Identity] = set()
        self.sessions: dict[Identity, SessionHandler] = {}  # the least recently used first
        self.traces: dict[Identity, Trace] = {}  # the last turns of closed sessions, for `evoke inspect`

    @contextmanager
    def using(self, identity: Identity, route_epoch: str) -> Iterator[SessionHandler | None]:
        """Gives the session if it is open, and cannot have been changed by another engine. The caller has its lock."""
        if self._route_epochs.get(identity) != route_epoch:
            self.close(identity)
        self._in_use.add(identity)
        try:
            yield self.sessions.get(identity)
        finally:
            self._in_use.remove(identity)
            if identity in self.sessions:
                self.sessions[identity] = self.sessions.pop(identity)
            if len(self.sessions) > _MAX_SESSIONS:
                self.close(next((idle for idle in self.sessions if idle not in self._in_use), identity))

    async def confirm(self, identity: Identity, route_epoch: str) -> None:
        """Raises unless the session is open here, and nobody has taken it over. Only the router may move a session."""
        session = self.sessions.get(identity) if self._route_epochs.get(identity) == route_epoch else None
        if not session or not await Offload(Lane.STORE, session.durable.log.is_current, abandonable=True):
            raise RerouteError(f"session {identity[1]!r} may be on another engine")

    @property
    def busy(self) -> frozenset[Identity]:
        """Any thread may read it."""
        return frozenset(self._in_use)

    def add(self, identity: Identity, session: SessionHandler, route_epoch: str) -> None:
        self.sessions[identity], self._route_epochs[identity] = session, route_epoch

    def close(self, identity: Identity) -> None:
        """Takes the session out of the hot tier and out of memory."""
        self._route_epochs.pop(identity, None)
        if session := self.sessions.pop(identity, None):
            self._pool.release(session.account)
            if session.last_trace:
                self.traces.pop(identity, None)
                self.traces[identity] = session.last_trace
                if len(self.traces) > _MAX_TRACES:
                    del self.traces[next(iter(self.traces))]

    def forget(self, identity: Identity) -> bool:
        """Drops what is left of a session that another engine has changed. Returns False if it is in use here."""
        if identity in self._in_use:
            return False
        self.close(identity)
        self.forget_trace(identity)
        return True

    def forget_trace(self, identity: Identity) -> None:
        self.traces.pop(identity, None)
        if session := self.sessions.get(identity):
            session.last_trace = None
