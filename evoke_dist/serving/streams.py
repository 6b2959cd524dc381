"""Server-sent events. A stream's headers do not wait for a slow first token, and a silent stream gets comments."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse

from evoke_dist.errors import EvokeError
from evoke_dist.serving.errors import error_event

Json = dict[str, Any]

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


def _as_text(event: Json, is_named: bool) -> str:
    name = f"event: {event['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(event)}\n\n"
