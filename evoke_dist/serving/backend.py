"""The service as the routes use it, and a request that runs in a thread for as long as its client waits."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable, Generator
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import Request

from evoke_dist.api.requests import SessionOptions
from evoke_dist.api.results import Answered, Event, Progress, Token
from evoke_dist.errors import CancelledError, InputError
from evoke_dist.policies import POLICIES, check_policy

_WATCH_SECONDS = 0.25

Run = Generator[Event, None, Answered]
Output = str | Token | Answered
Stream = Callable[..., Run]  # Backend.stream, tied to one request


class Backend(Protocol):
    def ask_router(self, method: str, *arguments: Any) -> Any: ...

    def call(self, method: str, options: SessionOptions, *arguments: Any) -> Any: ...

    def stream(
        self,
        method: str,
        options: SessionOptions,
        *arguments: Any,
        request_id: str | None = None,
        stopping: threading.Event | None = None,
    ) -> Run: ...


@dataclass(frozen=True)
class Defaults:
    """For requests that do not say."""

    budget: int | None = None
    policy: str | None = None
    codec: str | None = None

    def options(
        self, tenant: str, name: str, budget: int | None, policy: str | None, codec: str | None
    ) -> SessionOptions:
        if policy and policy != self.policy:
            if policy.partition("(")[0].strip() not in POLICIES:  # a request must not be able to import a module
                raise InputError(f"unknown policy {policy!r}: choose from {', '.join(POLICIES)}")
            check_policy(policy)
        return SessionOptions(
            name, self.budget if budget is None else budget, policy or self.policy, codec or self.codec, tenant=tenant
        )


async def started(backend: Backend, request: Request, run: Callable[[Stream], Run]) -> AsyncIterator[Output]:
    """Returns once there is a first output, so that a refusal can still be given its status. The last is the answer."""
    first = await anext(outputs := _outputs(backend, request, run))

    async def every() -> AsyncIterator[Output]:
        async with contextlib.aclosing(outputs):
            yield first
            async for output in outputs:
                yield output

    return every()


async def _outputs(backend: Backend, request: Request, run: Callable[[Stream], Run]) -> Any:
    loop, queue, stopping = asyncio.get_running_loop(), asyncio.Queue[Output | Exception](), threading.Event()

    stream = functools.partial(backend.stream, request_id=request.state.id, stopping=stopping)

    def work() -> None:
        output: Output | Exception
        try:
            with contextlib.closing(events := run(stream)):
                while not stopping.is_set():
                    if not isinstance(event := next(events), Progress):
                        loop.call_soon_threadsafe(queue.put_nowait, event)
            output = CancelledError("the client has gone")
        except StopIteration as end:
            output = end.value
        except Exception as error:  # raised in the request's own task
            output = error
        loop.call_soon_threadsafe(queue.put_nowait, output)

    async def watch() -> None:
        while not await request.is_disconnected():
            await asyncio.sleep(_WATCH_SECONDS)
        stopping.set()

    threading.Thread(target=work, name="evoke-http", daemon=True).start()
    watching = asyncio.create_task(watch())
    try:
        while not isinstance(output := await queue.get(), Answered | Exception):
            yield output
        if isinstance(output, Exception):
            raise output
        yield output
    finally:
        stopping.set()
        watching.cancel()
