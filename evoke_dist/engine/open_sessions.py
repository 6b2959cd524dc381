"""The sessions that are open on an engine. Each has a seat, which one request at a time may take."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from evoke_dist.api.requests import Identity
from evoke_dist.engine.live_session import Session
from evoke_dist.engine.scheduler.page_pool import PagePool
from evoke_dist.errors import UnavailableError

TURN_SECONDS = 3600.0
_OPEN_SESSIONS = 256  # past this, the longest idle is closed; its log opens it again


@dataclass
class Seat:
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    session: Session | None = None
    tenure: str = ""


class Seats:
    def __init__(self, pool: PagePool) -> None:
        self._pool, self._lock = pool, threading.Lock()
        self._seats: OrderedDict[Identity, Seat] = OrderedDict()

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(max(seat.users - 1, 0) for seat in self._seats.values())

    def sessions(self) -> dict[Identity, Session]:
        with self._lock:
            return {identity: session for identity, seat in self._seats.items() if (session := seat.session)}

    @contextmanager
    def taken(self, identity: Identity, tenure: str) -> Iterator[Seat]:
        with self._lock:
            seat = self._seats.setdefault(identity, Seat())
            seat.users += 1
            self._seats.move_to_end(identity)
        acquired = seat.lock.acquire(timeout=TURN_SECONDS)
        try:
            if not acquired:
                raise UnavailableError(f"session {identity[1]!r} has been busy for {TURN_SECONDS:g} s")
            if seat.tenure != tenure:
                self.vacate(seat)
                seat.tenure = tenure
            yield seat
        finally:
            if acquired:
                seat.lock.release()
            with self._lock:
                seat.users -= 1
                if not seat.users and seat.session is None:
                    del self._seats[identity]
                if len(self._seats) > _OPEN_SESSIONS:
                    for idle in [identity for identity, other in self._seats.items() if not other.users][:1]:
                        self.vacate(self._seats.pop(idle))

    def close_if_idle(self, identity: Identity) -> None:
        with self._lock:
            if identity in self._seats and not self._seats[identity].users:
                self.vacate(self._seats.pop(identity))

    def vacate(self, seat: Seat) -> None:
        if seat.session is not None:
            self._pool.release(seat.session.account)
            seat.session = None
