"""The service as the HTTP routes use it. A request runs for as long as its client stays connected."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from fastapi import Request

from evoke_dist.api.handle import RequestHandle
from evoke_dist.api.requests import SessionOptions
from evoke_dist.api.results import CountedReply, Event, Progress, ServiceInfo, Token
from evoke_dist.engine.calls import Call
from evoke_dist.errors import EvokeError, InputError
from evoke_dist.policies import POLICIES, check_policy
from evoke_dist.serving.access import Access
from evoke_dist.store.members import Roster

T = TypeVar("T")
Output = str | Token | CountedReply
Outputs = AsyncGenerator[Output, None]  # a reply's pieces, and last the whole answer


class Backend(Protocol):
    """`submit` returns at once. The other methods block, so only routes that run on a thread may call them."""

    def submit(
        self, call: Call[T], emit: Callable[[Event], None] | None = None, request_id: str | None = None
    ) -> RequestHandle[T]: ...

    def access(self) -> Access: ...

    def info(self) -> ServiceInfo: ...

    def readiness(self) -> Progress | EvokeError | None: ...

    def roster(self) -> Roster: ...

    def metrics(self) -> bytes: ...

    def sessions(self, tenant: str) -> list[str]: ...


@dataclass(frozen=True)
class Defaults:
    """The settings of requests that give none."""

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


async def result_of(handle: RequestHandle[T]) -> T:
    try:
        return await asyncio.wrap_future(handle.future)
    finally:
        handle.cancel()


async def generate(backend: Backend, request: Request, call: Call[CountedReply], streams: bool) -> Outputs:
    """Runs the call, and cancels it as soon as the client disconnects. Without `streams`, only the answer comes."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[Event | None]()

    def put(event: Event | None) -> None:
        loop.call_soon_threadsafe(events.put_nowait, event)

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        handle.cancel()

    handle = backend.submit(call, put if streams else None, request.state.id)
    handle.future.add_done_callback(lambda _: put(None))
    watching = asyncio.create_task(cancel_on_disconnect())
    try:
        while (event := await events.get()) is not None:
            if not isinstance(event, Progress):
                yield event
        yield handle.result()
    finally:
        handle.cancel()
        watching.cancel()


async def started(outputs: Outputs) -> Outputs:
    """Waits for the first output, so that a refusal can still be sent as an HTTP status."""
    first = await anext(outputs)

    async def every() -> Outputs:
        async with contextlib.aclosing(outputs):
            yield first
            async for output in outputs:
                yield output

    return every()
