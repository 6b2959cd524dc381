"""Server-sent events. A stream's headers do not wait for a slow first token, and a silent stream gets comments."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse

from evoke_client.errors import EvokeError
from evoke_dist.serving.errors import error_event

Json = dict[str, Any]
T = TypeVar("T")

_REFUSAL_SECONDS = 1.5  # an error that comes sooner is sent as an HTTP status
_KEEP_ALIVE_SECONDS = 5.0
_KEEP_ALIVE = ": keep-alive\n\n"
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def event_stream(
    request: Request, events: AsyncGenerator[Json, None], is_named: bool = False, last: str | None = None
) -> StreamingResponse:
    """With `is_named`, each event's `type` is its name too. `last` is a closing line of data."""
    queue = asyncio.Queue[Json | Exception | None]()

    async def pump() -> None:
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    queue.put_nowait(event)
            queue.put_nowait(None)
        except Exception as error:
            queue.put_nowait(error)

    async def next_event(seconds: float) -> Json | Exception | str | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await queue.get()
        return _KEEP_ALIVE

    async def lines(event: Json | Exception | str | None) -> AsyncIterator[str]:
        try:
            while event is not None:
                if isinstance(event, EvokeError):
                    yield _as_text(error_event(request.scope["path"], event), is_named)
                    break
                if isinstance(event, Exception):
                    raise event
                yield event if isinstance(event, str) else _as_text(event, is_named)
                event = await next_event(_KEEP_ALIVE_SECONDS)
            if last:
                yield f"data: {last}\n\n"
        finally:
            pumping.cancel()

    pumping = asyncio.create_task(pump())  # if the response is never sent, the client's disconnection ends it
    if isinstance(first := await next_event(_REFUSAL_SECONDS), Exception):
        raise first
    return StreamingResponse(lines(first), media_type="text/event-stream", headers=_HEADERS)


async def with_pauses(events: AsyncGenerator[T, None], seconds: Callable[[], float]) -> AsyncGenerator[T | None, None]:
    """Yields None whenever there has been no event for that long."""
    coming = None
    try:
        while True:
            coming = coming or asyncio.ensure_future(anext(events, None))
            await asyncio.wait([coming], timeout=seconds())
            if not coming.done():
                yield None
                continue
            event = coming.result()
            coming = None
            if event is None:
                return
            yield event
    finally:
        if coming:
            coming.cancel()
            await asyncio.wait([coming])
        await events.aclose()


def _as_text(event: Json, is_named: bool) -> str:
    name = f"event: {event['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(event)}\n\n"
