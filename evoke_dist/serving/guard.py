"""What an HTTP request must pass before a route sees it: its key, the queue, and the limits on its body."""

import asyncio
import uuid

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evoke_dist import limits
from evoke_dist.access import Access
from evoke_dist.errors import BusyError, EvokeError, InputError
from evoke_dist.serving.responses import failed, status_of

_OPEN_PATHS = ("/health",)  # probes have no key
_UNQUEUED_PATHS = ("/health", "/metrics")
_BODY_SECONDS = 300
_INLINE_BYTES = 1 << 20


class Guard:
    """Leaves `caller` and `id` in the request's state."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._requests = self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, body = Request(scope, receive), bytearray()
        request.state.id = uuid.uuid4().hex

        async def labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request.state.id.encode())]
            await send(message)

        async def replayed() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        self._requests += 1
        try:
            self._admit(request)
            await self._read(request, body)
            await _check_body((unread := [bytes(body)])[0])
        except EvokeError as error:
            await failed(request, status_of(error), str(error))(scope, receive, labelled)
        else:
            await self._app(scope, replayed, labelled)
        finally:
            self._requests, self._held_bytes = self._requests - 1, self._held_bytes - len(body)

    def _admit(self, request: Request) -> None:
        if (path := request.scope["path"]) not in _OPEN_PATHS or request.method != "GET":
            request.state.caller = self._access.caller(request.headers.get("authorization", ""))
        if self._requests > limits.QUEUED_REQUESTS and path not in _UNQUEUED_PATHS:
            raise BusyError(f"the server has {limits.QUEUED_REQUESTS} requests, which is the limit: try again later")
        declared_bytes = int(request.headers.get("content-length", 0))
        if request.method == "GET" and (declared_bytes or "transfer-encoding" in request.headers):
            raise InputError("a GET takes no body")
        limits.check_bytes("the body", declared_bytes, limits.BODY_BYTES)

    async def _read(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._held_bytes += len(piece)
                    limits.check_bytes("the body", len(body), limits.BODY_BYTES)
                    if len(body) > _INLINE_BYTES and self._held_bytes > limits.BODIES_BYTES:
                        raise BusyError("the server holds as many large requests as it may: try again later")
        except (TimeoutError, ClientDisconnect):
            raise InputError(f"the body did not arrive whole within {_BODY_SECONDS} s") from None


async def _check_body(body: bytes) -> None:
    if b"\0" in body[:4]:  # the parser would take UTF-16, which the limits cannot count
        raise InputError("the body must be JSON in UTF-8")
    if len(body) > _INLINE_BYTES:
        await asyncio.to_thread(limits.check_json, "the body", body)
    elif body:
        limits.check_json("the body", body)
