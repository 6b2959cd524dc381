"""ASGI middleware that checks a request's sender, the queue length and the body's limits before any route runs."""

import asyncio
import contextlib
import ipaddress
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evoke_client.api import limits
from evoke_client.errors import BusyError, EvokeError, ForbiddenError, InputError
from evoke_dist.serving.access import Access
from evoke_dist.serving.errors import refusal

_PUBLIC_PATHS = ("/health", "/ready")  # health probes have no API key
_UNQUEUED_PATHS = ("/health", "/ready", "/metrics")
_BODY_SECONDS = 300
_DISCARD_SECONDS, _PAUSE_SECONDS = 10, 1
_INLINE_BYTES = 1 << 20


@dataclass
class _Body:
    pieces: list[bytes] = field(default_factory=list)
    size_bytes: int = 0
    ended: bool = False


class Guard:
    """Sets `request.state.caller` and `request.state.id` for the routes."""

    def __init__(self, app: ASGIApp, access: Access, host: str, origins: Collection[str]) -> None:
        """`host` is the name or address that the server listens on. `origins` are the web pages that may call it."""
        self._app = app
        self._access = access
        self._host = host.lower()
        self._origins = origins
        self._requests = self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, body = Request(scope, receive), _Body()
        request.state.id = uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ids = ((name, request.state.id.encode()) for name in (b"x-request-id", b"request-id"))
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        async def replay_body() -> Message:
            return {"type": "http.request", "body": body.pieces.pop()} if body.pieces else await receive()

        self._requests += 1
        try:
            try:
                self._admit(request)
                await self._read(receive, body)
                if request.method != "PUT":  # whose body is a file
                    await _check_body(body.pieces[0])
            except EvokeError as error:
                rejection, body.pieces = refusal(request, error), []
            else:
                return await self._app(scope, replay_body, send_with_id)
        finally:
            self._requests, self._held_bytes = self._requests - 1, self._held_bytes - body.size_bytes
        if body.size_bytes or "expect" not in request.headers:
            await _discard(receive, body)
        await rejection(scope, receive, send_with_id)

    def _admit(self, request: Request) -> None:
        if not self._access.callers:
            self._refuse_web_pages(request)
        if (path := request.scope["path"]) not in _PUBLIC_PATHS or request.method != "GET":
            key = request.headers.get("x-api-key")  # Anthropic's clients send this one
            request.state.caller = self._access.caller(
                f"Bearer {key}" if key else request.headers.get("authorization", "")
            )
        if self._requests > limits.QUEUED_REQUESTS and path not in _UNQUEUED_PATHS:
            raise BusyError(f"the server has {limits.QUEUED_REQUESTS} requests, which is the limit: try again later")
        declared_bytes = int(request.headers.get("content-length", 0))
        if request.method == "GET" and (declared_bytes or "transfer-encoding" in request.headers):
            raise InputError("a GET request must not have a body")
        limits.check_bytes("the body", declared_bytes, limits.BODY_BYTES)

    def _refuse_web_pages(self, request: Request) -> None:
        """Any page can make a browser call loopback, and can read the reply if its own name resolves there."""
        host = request.headers.get("host", "localhost")  # only a browser is sure to send it
        if not self._is_own(host):
            raise ForbiddenError(
                f"a server without API keys does not answer for the host {host!r:.80}: "
                "call it as localhost, or give it --keys-file"
            )
        origin = request.headers.get("origin")
        is_allowed = origin in (None, f"{request.scope['scheme']}://{host}", *self._origins) or "*" in self._origins
        if not is_allowed:
            raise ForbiddenError(f"web pages from {origin!r:.80} may not call this server: add it to --cors-origins")

    def _is_own(self, host: str) -> bool:
        """It looks up no name, since a page's owner decides what that gives."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", self._host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    async def _read(self, receive: Receive, body: _Body) -> None:
        """Reads the whole body, and joins it into a single element of `body.pieces`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BODY_SECONDS):
                while not body.ended and (message := await receive())["type"] == "http.request":
                    body.pieces.append(piece := message.get("body", b""))
                    body.size_bytes, body.ended = body.size_bytes + len(piece), not message.get("more_body")
                    self._held_bytes += len(piece)
                    limits.check_bytes("the body", body.size_bytes, limits.BODY_BYTES)
                    if body.size_bytes > _INLINE_BYTES and self._held_bytes > limits.BODIES_BYTES:
                        raise BusyError("the server is holding too many large requests: try again later")
        if not body.ended:
            raise InputError(f"the body did not arrive completely within {_BODY_SECONDS} s")
        body.pieces = [b"".join(body.pieces)]


async def _discard(receive: Receive, body: _Body) -> None:
    """Reads the rest of a rejected body. Most clients would otherwise see a broken connection, not the error."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_SECONDS):
            while not body.ended:
                body.ended = not (await asyncio.wait_for(receive(), _PAUSE_SECONDS)).get("more_body")


async def _check_body(body: bytes) -> None:
    if b"\0" in body[:4]:  # the JSON parser would accept UTF-16, but the limit checks assume UTF-8
        raise InputError("the body must be JSON in UTF-8")
    if len(body) > _INLINE_BYTES:
        await asyncio.to_thread(limits.check_json, "the body", body)
    elif body:
        limits.check_json("the body", body)
