"""A running service, as a process on Ray reaches it: each call goes to its session's engine, or to the router."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from evoke_client.api.calls import Call, EngineCall
from evoke_client.api.results import Progress
from evoke_client.background import RequestHandle, Requests
from evoke_client.errors import EvokeError, FencedError, UnavailableError
from evoke_client.retries import Backoff
from evoke_client.transport import Emit
from evoke_dist.actors.engine_client import EngineClient
from evoke_dist.actors.protocol import ROUTER
from evoke_dist.actors.remote import CallGuard, RemoteActor
from evoke_dist.api.internal import Readiness

T = TypeVar("T")

_START_SECONDS = 4 * 3600.0  # a large model may have to be downloaded


class Service:
    def __init__(self, namespace: str, guard: CallGuard = contextlib.nullcontext) -> None:
        self.guard = guard
        self._router = RemoteActor[Any](ROUTER, namespace, guard)
        self._engines = EngineClient(namespace, self._ask_router, guard)
        self._requests = Requests()

    async def run(self, call: Call[T], emit: Emit | None = None, request_id: str | None = None) -> T:
        """Await it on the background loop. It tries again while an engine or the router restarts."""
        if isinstance(call, EngineCall):
            return cast(T, await self._engines.run(call, emit, request_id))
        backoff = Backoff()
        while True:
            try:
                return await self._ask_router(call)
            except (UnavailableError, FencedError) as error:
                await asyncio.sleep(backoff.delay_after(error))

    def submit(self, call: Call[T], emit: Emit | None = None, request_id: str | None = None) -> RequestHandle[T]:
        """Starts `run` from any thread."""
        return self._requests.start(self.run(call, emit, request_id))

    def wait_until_ready(self, report: Callable[[Progress], None]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while (waiting_for := self.submit(Readiness()).result()) is not None:
            if isinstance(waiting_for, EvokeError):
                raise waiting_for
            if time.monotonic() > deadline:
                raise UnavailableError(f"the service was not ready after {_START_SECONDS:g} s ({waiting_for.step})")
            report(waiting_for)
            time.sleep(0.05)

    def close(self) -> None:
        """Cancels what was submitted."""
        self._requests.cancel()

    async def _ask_router(self, call: Call[T]) -> T:
        return cast(T, await self._router.call_async(lambda router: router.run.remote(call)))
