"""Sends each request to its session's engine, and tries it again on another engine if that one fails.

It asks the router only for a session that it does not know, or after a failure.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import math
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from evoke_dist.actors.engine_connection import EngineConnections
from evoke_dist.actors.protocol import Route, Update
from evoke_dist.actors.remote import CallGuard, in_background
from evoke_dist.actors.suspects import Crashes, Suspects
from evoke_dist.api.handle import RequestHandle
from evoke_dist.api.requests import Identity
from evoke_dist.api.results import CountedReply, Event, Reply, Token
from evoke_dist.engine.calls import Call, Delete, Release
from evoke_dist.errors import CrashError, EngineDiedError, EvokeError, FencedError, RerouteError, UnavailableError

T = TypeVar("T")

_FAILOVER_SECONDS = 120.0
_MAX_OUTAGES = 4
_RETRY_SECONDS = 0.25
_CLOSE_SECONDS = 4.0
_CACHED_ROUTES = 10_000


class Routing(Protocol):
    async def find_route(self, session: Identity, avoid: str | None, prefix: bytes | None) -> Route | None:
        """Returns None while no engine is running."""

    async def drop_route(self, session: Identity) -> None: ...

    async def report_abandoned(self, session: Identity, request_id: str, cause: str) -> None: ...


class EngineClient:
    """Thread-safe. A request in progress costs no thread."""

    def __init__(self, namespace: str, routing: Routing, guard: CallGuard = contextlib.nullcontext) -> None:
        self._routing, self._guard, self._engines = routing, guard, EngineConnections(namespace, guard)
        self._running: set[RequestHandle[Any]] = set()
        self._routes: dict[Identity, Route] = {}  # the least recently used first
        self._suspects = Suspects()

    def submit(
        self, call: Call[T], emit: Callable[[Event], None] | None = None, request_id: str | None = None
    ) -> RequestHandle[T]:
        """`emit` runs on a background thread, and must not block.

        Every attempt has the same request id, so the request is applied at most once, and no text is emitted twice.
        """
        self._running.add(handle := in_background(self._run(call, emit, request_id or uuid.uuid4().hex)))
        handle.future.add_done_callback(lambda _: self._running.discard(handle))
        return handle

    def close(self) -> None:
        """Cancels the requests in progress."""
        for handle in (running := self._running.copy()):
            handle.cancel()
        concurrent.futures.wait([handle.future for handle in running], _CLOSE_SECONDS)

    async def _run(self, call: Call[T], emit: Callable[[Event], None] | None, request_id: str) -> T:
        session, backoff, avoid = (call.options.tenant, call.options.name), Backoff(), None
        stream = _ResumedStream(emit) if emit else None
        crashes = Crashes()
        ends_route = isinstance(call, Release | Delete)
        cached = None if ends_route else self._routes.get(session)
        while True:
            route, cached = cached, None
            try:
                if not (route := route or await self._routing.find_route(session, avoid, call.prefix)):
                    raise UnavailableError("no engine is running")
                receive = stream.begin() if stream else None
                last = await self._attempt(route, call, request_id, receive, backoff.failures, crashes)
                if isinstance(last.error, RerouteError):
                    avoid = route.engine if last.is_shed else None
                    continue
                self._cache(session, None if ends_route else route)
                if last.error:
                    route = None  # the engine itself works, so the next attempt need not avoid it
                    with self._guard():
                        raise last.error
                if stream and isinstance(last.result, Reply | CountedReply):  # one from the log has no events
                    stream.continue_with(last.result.text)
                if ends_route:
                    with contextlib.suppress(UnavailableError):  # a restarted router has no routes anyway
                        await self._routing.drop_route(session)
                return cast(T, last.result)
            except CrashError as error:
                self._cache(session, None)
                await self._report_abandoned(session, request_id, error)
                raise
            except (UnavailableError, FencedError) as error:
                self._cache(session, None)
                try:
                    await asyncio.sleep(backoff.delay_after(error))
                except EvokeError as final:
                    await self._report_abandoned(session, request_id, final)
                    raise
                avoid = route.engine if route else None

    async def _attempt(
        self,
        route: Route,
        call: Call[Any],
        request_id: str,
        emit: Callable[[Event], None] | None,
        failures: int,
        crashes: Crashes,
    ) -> Update:
        async with self._suspects.turn(crashes):
            if crashes.count:  # or an engine that is still down would count as another crash
                await self._engines.check_ready(route)
            async with self._suspects.attempt(crashes, route.engine):
                last = await self._engines.attempt(route, call, request_id, emit, failures)
                if isinstance(last.error, EngineDiedError):
                    raise last.error
                return last

    async def _report_abandoned(self, session: Identity, request_id: str, error: EvokeError) -> None:
        with contextlib.suppress(EvokeError, TimeoutError):  # the router may be what has failed
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._routing.report_abandoned(session, request_id, str(error))

    def _cache(self, session: Identity, route: Route | None) -> None:
        self._routes.pop(session, None)
        if route:
            self._routes[session] = dataclasses.replace(route, is_cached=True)
            if len(self._routes) > _CACHED_ROUTES:
                del self._routes[next(iter(self._routes))]


class Backoff:
    """Spaces out a request's attempts, and gives up once an outage has lasted too long.

    A failure long after the last one begins a new outage, so that a long request outlives a few. Their number is
    limited, because attempts that each fail slowly look the same.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self.failures, self._outages = clock, 0, 0
        self._first = self._last = -math.inf  # the times of this outage's failures

    def delay_after(self, error: EvokeError) -> float:
        """Returns the seconds to wait before the next attempt, or raises the error."""
        if (now := self._clock()) - self._last > _FAILOVER_SECONDS:
            self._first, self._outages = now, self._outages + 1
        self._last, self.failures = now, self.failures + 1
        if now - self._first > _FAILOVER_SECONDS or self._outages > _MAX_OUTAGES:
            raise type(error)(f"{error}; gave up after {self.failures} attempts") from error
        return min(_RETRY_SECONDS + (now - self._first) / 8, 2.0)


class _ResumedStream:
    """A later attempt generates the reply again from its start. This passes on only what the caller has not seen."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit, self._sent_text, self._sent_tokens = emit, "", 0
        self._attempt_characters = 0

    def begin(self) -> Callable[[Event], None]:
        """Returns the function that receives a new attempt's events."""
        self._attempt_characters = 0
        return self._receive

    def continue_with(self, text: str, start: int = 0) -> None:
        """`text` is the reply from character `start` on."""
        if not text.startswith(seen := self._sent_text[start : start + len(text)]):
            raise EvokeError("an engine failed in mid-reply, and the one that took over wrote another text")
        if new := text[len(seen) :]:
            self._sent_text += new
            self._emit(new)

    def _receive(self, event: Event) -> None:
        if isinstance(event, str):
            self.continue_with(event, self._attempt_characters)
            self._attempt_characters += len(event)
        elif not isinstance(event, Token):
            self._emit(event)
        elif event.index == self._sent_tokens:
            self._sent_tokens += 1
            self._emit(event)
