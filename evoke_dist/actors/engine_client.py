"""Sends each request to its session's engine, and tries it again on another engine if that one fails.

It asks the router only for a session that it does not know, or after a failure.
"""

import asyncio
import contextlib
import dataclasses
import uuid
from typing import Any, Protocol, TypeVar, cast

from evoke_client.api.calls import Call, EngineCall
from evoke_client.api.requests import Identity
from evoke_client.api.results import CountedReply, Reply
from evoke_client.errors import CrashError, EngineDiedError, EvokeError, FencedError, RerouteError, UnavailableError
from evoke_client.retries import Backoff, ResumedStream
from evoke_client.transport import Emit
from evoke_dist.actors.engine_connection import EngineConnections
from evoke_dist.actors.protocol import DropRoute, FindRoute, ReportAbandoned, Route, Update
from evoke_dist.actors.remote import CallGuard
from evoke_dist.actors.suspects import Crashes, Suspects
from evoke_dist.api.internal import Chat
from evoke_dist.store.interim import NeedsSuffixError

T = TypeVar("T")

_REPORT_SECONDS = 4.0
_CACHED_ROUTES = 10_000


class AskRouter(Protocol):
    """Tries once."""

    async def __call__(self, call: Call[T]) -> T: ...


class EngineClient:
    """Use it from the background loop."""

    def __init__(self, namespace: str, ask_router: AskRouter, guard: CallGuard = contextlib.nullcontext) -> None:
        self._ask_router = ask_router
        self._guard = guard
        self._engines = EngineConnections(namespace, guard)
        self._routes: dict[Identity, Route] = {}  # the least recently used first
        self._suspects = Suspects()

    async def run(self, call: EngineCall[T], emit: Emit | None = None, request_id: str | None = None) -> T:
        """Every attempt has the same request id, so the call is applied at most once, and no text is emitted twice."""
        request_id = request_id or uuid.uuid4().hex
        session = call.options.identity
        backoff = Backoff()
        avoid = None
        stream = ResumedStream(emit) if emit else None
        crashes = Crashes()
        cached = None if call.closes_session else self._routes.get(session)
        while True:
            route, cached = cached, None
            try:
                if not (route := route or await self._ask_router(FindRoute(session, avoid, call.prefix))):
                    raise UnavailableError("no engine is running")
                receive = stream.begin() if stream else None
                last = await self._attempt(route, call, request_id, receive, backoff.failures, crashes)
                if isinstance(last.error, RerouteError):
                    avoid = route.engine if last.is_shed else None
                    continue
                self._cache(session, None if call.closes_session else route)
                if last.error:
                    route = None  # the engine itself works, so the next attempt need not avoid it
                    with self._guard():
                        raise last.error
                if stream and isinstance(last.result, Reply | CountedReply):  # one from the log has no events
                    stream.continue_with(last.result.text)
                if call.closes_session:
                    with contextlib.suppress(UnavailableError):  # a restarted router has no routes anyway
                        await self._ask_router(DropRoute(session))
                return cast(T, last.result)
            except CrashError as error:
                self._cache(session, None)
                await self._report_abandoned(session, request_id, error)
                raise
            except (UnavailableError, FencedError) as error:
                self._cache(session, None)
                if isinstance(error, NeedsSuffixError) and isinstance(call, Chat) and call.history.is_guessed:
                    raise  # the server starts another session, instead of waiting for the stores
                try:
                    await asyncio.sleep(backoff.delay_after(error))
                except EvokeError as final:
                    await self._report_abandoned(session, request_id, final)
                    raise
                avoid = route.engine if route else None

    async def _attempt(
        self,
        route: Route,
        call: EngineCall[Any],
        request_id: str,
        emit: Emit | None,
        failures: int,
        crashes: Crashes,
    ) -> Update:
        async with self._suspects.turn(crashes):
            if crashes.count:  # or an engine that is still down would count as another crash
                await self._engines.to(route.engine).check_ready()
            async with self._suspects.attempt(crashes, route.engine):
                last = await self._engines.to(route.engine).attempt(route, call, request_id, emit, failures)
                if isinstance(last.error, EngineDiedError):
                    raise last.error
                return last

    async def _report_abandoned(self, session: Identity, request_id: str, error: EvokeError) -> None:
        with contextlib.suppress(EvokeError, TimeoutError):  # the router may be what has failed
            async with asyncio.timeout(_REPORT_SECONDS):
                await self._ask_router(ReportAbandoned(session, request_id, str(error)))

    def _cache(self, session: Identity, route: Route | None) -> None:
        self._routes.pop(session, None)
        if route:
            self._routes[session] = dataclasses.replace(route, is_cached=True)
            if len(self._routes) > _CACHED_ROUTES:
                del self._routes[next(iter(self._routes))]
