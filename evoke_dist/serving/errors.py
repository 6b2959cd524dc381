"""Error responses, with the statuses and codes that each API's clients act on."""

import json
from typing import Any

from fastapi import Request, Response

from evoke_client import errors
from evoke_client.api import wire
from evoke_client.errors import EvokeError


class MissingError(errors.NotFoundError):
    """What the route's path names does not exist."""


class PreviousResponseError(errors.NotFoundError):
    """`previous_response_id` names no response that can be continued."""


_KINDS: dict[type[EvokeError], tuple[int, str | None]] = {  # a subclass must come before its base class
    MissingError: (404, "not_found"),
    PreviousResponseError: (400, "previous_response_not_found"),
    errors.ContextLengthError: (400, "context_length_exceeded"),
    errors.SessionLengthError: (413, "context_length_exceeded"),
    errors.TooLargeError: (413, "request_too_large"),
    errors.InputError: (400, None),
    errors.CrashError: (400, "request_crashes_engines"),  # clients would retry a 500
    errors.ForbiddenError: (403, None),
    errors.AccessError: (401, "invalid_api_key"),
    errors.BusyError: (429, "rate_limit_exceeded"),
    errors.QuotaError: (429, "insufficient_quota"),
    errors.CancelledError: (499, None),
    errors.UnavailableError: (503, None),
    errors.StoreFullError: (507, None),
    errors.DiskError: (507, None),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def refusal(request: Request, error: EvokeError) -> Response:
    status, code = _kind_of(error)
    if request.scope["path"].startswith(wire.PATH):
        return Response(json.dumps(wire.encode_error(error)), status, _HEADERS.get(status), "application/json")
    return failed(request, status, str(error), code=code)


def failed(request: Request, status: int, message: str, field: str | None = None, code: str | None = None) -> Response:
    path = request.scope["path"]
    content = json.dumps(_body(path, status, message, field, code))  # ASCII-escaped: it may quote invalid Unicode
    headers = {"X-Should-Retry": "false"} if code == "insufficient_quota" else {}
    status = 422 if status == 400 and not path.startswith("/v1/") else status
    return Response(content, status, _HEADERS.get(status, {}) | headers, "application/json")


def error_event(path: str, error: EvokeError) -> dict[str, Any]:
    """For an error that comes after a stream's headers."""
    if path.startswith(wire.PATH):
        return wire.encode_error(error)
    status, code = _kind_of(error)
    body = _body(path, status, str(error), None, code)
    return body["error"] | body | {"type": "error"} if path.startswith("/v1/responses") else body


def _kind_of(error: EvokeError) -> tuple[int, str | None]:
    return next((found for kind, found in _KINDS.items() if isinstance(error, kind)), (500, None))


def _body(path: str, status: int, message: str, field: str | None, code: str | None) -> dict[str, Any]:
    if not path.startswith("/v1/"):
        kind = "overloaded" if code == "rate_limit_exceeded" else "validation" if status < 500 else "generation"
        return {"error": message, "error_type": kind}
    is_too_long = code == "context_length_exceeded"  # clients look for these words, and then compact their history
    if path.startswith("/v1/messages"):
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": "prompt is too long: " * is_too_long + message}}
    kind = "invalid_request_error" if status < 500 else "server_error"
    message = "the input exceeds the context window, or maximum context length: " * is_too_long + message
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}
