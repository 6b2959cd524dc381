"""Runs calls for the HTTP routes. A call runs for as long as its client stays connected."""

import asyncio
import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from fastapi import Request

from evoke_client.api import limits
from evoke_client.api.calls import Call
from evoke_client.api.requests import SessionOptions
from evoke_client.api.results import CountedReply, Event, Matched, Progress, PromptSize, Token
from evoke_client.background import RequestHandle
from evoke_client.errors import CancelledError, InputError
from evoke_dist.api.internal import Submit
from evoke_dist.config import DEFAULT_MAX_TOKENS
from evoke_dist.policies import POLICIES, check_policy

T = TypeVar("T")
Output = str | Token | PromptSize | Matched | CountedReply
Outputs = AsyncGenerator[tuple[int, Output], None]  # by call: a reply's pieces, and last the whole answer


@dataclass(frozen=True)
class Defaults:
    """The settings of requests that give none."""

    budget: int | None = None
    policy: str | None = None
    codec: str | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    max_tokens: int = DEFAULT_MAX_TOKENS  # of a chat's reply

    def options(
        self, tenant: str, name: str, budget: int | None, policy: str | None, codec: str | None
    ) -> SessionOptions:
        self.check_policy(policy)
        return SessionOptions(
            name, self.budget if budget is None else budget, policy or self.policy, codec or self.codec, tenant=tenant
        )

    def check_policy(self, policy: str | None) -> None:
        if policy and policy != self.policy:
            if policy.partition("(")[0].strip() not in POLICIES:  # a request must not be able to import a module
                raise InputError(f"unknown policy {policy!r}: choose from {', '.join(POLICIES)}")
            check_policy(policy)


async def outcome_of(future: Future[T], request: Request) -> T:
    """For work in the sandbox, which ends if the client disconnects. The request's body must have been read."""
    watching = asyncio.create_task(_on_disconnect(request, future.cancel))
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if watching.done():
            raise CancelledError("the client has disconnected") from None
        raise
    finally:
        future.cancel()
        watching.cancel()


async def result_of(handle: RequestHandle[T], request: Request | None = None) -> T:
    """With `request`, whose body must have been read, it cancels the call if the client disconnects."""
    watching = request and asyncio.create_task(_on_disconnect(request, handle.cancel))
    try:
        return await asyncio.wrap_future(handle.future)
    finally:
        handle.cancel()
        if watching:
            watching.cancel()


async def generate(
    submit: Submit, request: Request, calls: Sequence[Call[CountedReply]], streams: bool, first_number: int = 0
) -> Outputs:
    """Runs the calls side by side until one fails or the client disconnects. Without `streams`, only answers come."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[tuple[int, Event | None]]()
    running, waiting = dict[int, RequestHandle[CountedReply]](), iter(enumerate(calls))

    def put(index: int, event: Event | None) -> None:
        loop.call_soon_threadsafe(events.put_nowait, (index, event))

    def put_end(index: int, _: object) -> None:
        put(index, None)

    def start_next() -> None:
        for index, call in itertools.islice(waiting, limits.CONCURRENT_CALLS - len(running)):
            id = f"{request.state.id}-{number}" if (number := first_number + index) else request.state.id
            running[index] = submit(call, functools.partial(put, index) if streams else None, id)
            running[index].future.add_done_callback(functools.partial(put_end, index))

    def cancel() -> None:
        for handle in running.values():
            handle.cancel()

    watching = asyncio.create_task(_on_disconnect(request, cancel))
    try:
        start_next()
        while running:
            index, event = await events.get()
            if event is None:
                yield index, running.pop(index).result()
                if watching.done() and len(calls) > 1:
                    raise CancelledError("the client has disconnected")
                start_next()
            elif not isinstance(event, Progress):
                yield index, event
    finally:
        cancel()
        watching.cancel()


async def _on_disconnect(request: Request, act: Callable[[], object]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    act()
