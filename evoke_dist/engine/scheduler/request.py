"""A request inside the engine: data, plus a coroutine that holds its progress."""

import contextvars
import time
import uuid
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from evoke_client.api.results import Event
from evoke_dist.engine.scheduler.needs import Need


@dataclass(frozen=True)
class RequestInfo:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # a retry has the same id
    route_epoch: str = ""  # changes whenever the session may have been on another engine in between
    has_cached_route: bool = False  # the router was not asked, so the epoch may be out of date
    arrived: float = field(default_factory=time.perf_counter)


class State(Enum):
    NEW = auto()
    WAITING_FOR_SESSION = auto()
    WAITING_FOR_PAGES = auto()
    WAITING_FOR_STEP = auto()
    IN_STEP = auto()
    WAITING_FOR_WORKER = auto()  # or for any other future
    READY = auto()  # it has what it waited for, and is about to be resumed
    FINISHED = auto()


@dataclass(eq=False)
class Request:
    coroutine: Coroutine[Need[Any], Any, Any]
    emit: Callable[[Event], None] = lambda _: None
    future: Future[Any] = field(default_factory=Future)
    context: contextvars.Context = field(default_factory=contextvars.Context)  # labels what the request logs

    # Only the scheduler's thread uses the rest.
    state: State = State.NEW
    need: Need[Any] | None = None
    work: Future[Any] | None = None  # of the function that it has offloaded
    session: Hashable | None = None  # whose lock it holds or waits for
    cancelled: bool = False
    pending_error: Exception | None = None  # a cancellation that has not been raised in the coroutine yet

    def take_pending_error(self) -> Exception | None:
        error, self.pending_error = self.pending_error, None
        return error
