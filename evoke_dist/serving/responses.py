"""Failures and event streams, in the shape that each kind of client expects."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

from evoke_dist.errors import CancelledError, EvokeError, InputError, StoreFullError, UnavailableError

_STATUSES = {InputError: 400, CancelledError: 499, UnavailableError: 503, StoreFullError: 507}


def status_of(error: EvokeError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def failure(status: int, message: str, for_openai: bool, field: str | None = None) -> dict[str, Any]:
    if not for_openai:
        return {"error": message, "error_type": "validation" if status < 500 else "generation"}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}


def event_stream(events: AsyncIterator[dict[str, Any]], last: str | None) -> StreamingResponse:
    """Only OpenAI's streams have a `last` line."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except EvokeError as error:
            yield f"data: {json.dumps(failure(status_of(error), str(error), last is not None))}\n\n"
        if last:
            yield f"data: {last}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
