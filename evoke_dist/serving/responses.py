"""Error responses and server-sent events, in the formats that OpenAI and TGI clients expect."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from evoke_dist import errors
from evoke_dist.errors import EvokeError

_STATUSES: dict[type[EvokeError], int] = {  # a subclass must come before its base class
    errors.TooLargeError: 413,
    errors.InputError: 400,
    errors.ForbiddenError: 403,
    errors.AccessError: 401,
    errors.BusyError: 429,
    errors.QuotaError: 429,
    errors.CancelledError: 499,
    errors.UnavailableError: 503,
    errors.StoreFullError: 507,
    errors.DiskError: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def status_of(error: EvokeError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def _error_body(status: int, message: str, for_openai: bool, field: str | None = None) -> dict[str, Any]:
    if not for_openai:
        return {"error": message, "error_type": "validation" if status < 500 else "generation"}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": None}}


def failed(request: Request, status: int, message: str, field: str | None = None) -> Response:
    for_openai = request.scope["path"].startswith("/v1/")
    content = json.dumps(_error_body(status, message, for_openai, field))  # ASCII-escaped: it may quote invalid Unicode
    status = 422 if status == 400 and not for_openai else status
    return Response(content, status, _HEADERS.get(status), "application/json")


def event_stream(events: AsyncIterator[dict[str, Any]], last: str | None) -> StreamingResponse:
    """Streams server-sent events. `last` is OpenAI's closing line; None selects TGI's format, which has none."""

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except EvokeError as error:
            yield f"data: {json.dumps(_error_body(status_of(error), str(error), last is not None))}\n\n"
        if last:
            yield f"data: {last}\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
