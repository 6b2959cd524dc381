"""The HTTP server: its own routes, its limits, and how failures are told."""

import json
import logging
import socket
import threading
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evoke_dist.errors import EvokeError, InputError, UnavailableError
from evoke_dist.machine import format_bytes
from evoke_dist.serving import openai, tgi
from evoke_dist.serving.backend import Backend, Defaults
from evoke_dist.serving.conversations import Conversations
from evoke_dist.serving.responses import failure, status_of

LARGEST_BODY_BYTES = 64 << 20
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Listening:
    host: str = "127.0.0.1"
    port: int = 8000
    idle_seconds: float = 86_400
    defaults: Defaults = field(default_factory=Defaults)


class HttpServer:
    def __init__(self, backend: Backend, listening: Listening) -> None:
        """Takes requests from the moment that it returns."""
        host, conversations = listening.host, Conversations(backend, listening.idle_seconds)
        app = _app(backend, conversations, listening.defaults)
        try:
            bound = socket.create_server(
                (host, listening.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{listening.port}: {error.strerror}") from None
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"
        config = uvicorn.Config(app, log_level=logging.ERROR, loop="asyncio", timeout_graceful_shutdown=_GRACE_SECONDS)
        self._server, self._closing = uvicorn.Server(config), threading.Event()
        self._thread = threading.Thread(target=self._server.run, args=([bound],), name="evoke-http", daemon=True)
        self._thread.start()

        def expire() -> None:
            while not self._closing.wait(min(listening.idle_seconds / 4, 60)):
                conversations.expire()

        threading.Thread(target=expire, name="evoke-expire", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        self._server.should_exit = True
        self._thread.join(2 * _GRACE_SECONDS)


def _app(backend: Backend, conversations: Conversations, defaults: Defaults) -> ASGIApp:
    app, engine = FastAPI(title="EVOKE", openapi_url=None), backend.ask_router("info").engines[0]
    app.include_router(openai.routes(backend, conversations, defaults, engine.model))
    app.include_router(tgi.routes(backend, defaults, engine))

    @app.get("/health")
    def health() -> dict[str, str]:
        if (waiting_for := backend.ask_router("readiness")) is not None:
            raise UnavailableError(f"the service is not ready: {getattr(waiting_for, 'step', waiting_for)}")
        return {"status": "ok"}

    @app.get("/stores")
    def stores() -> dict[str, Any]:
        roster = backend.ask_router("roster")
        return {"addresses": roster.addresses, "replicas": roster.replicas}

    @app.exception_handler(EvokeError)
    def refused(request: Request, error: EvokeError) -> Response:
        return _failed(request, status_of(error), str(error))

    @app.exception_handler(HTTPException)
    def unroutable(request: Request, error: HTTPException) -> Response:
        return _failed(request, error.status_code, f"{request.method} {request.url.path}: {error.detail}")

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return _failed(request, 400, f"the body is not valid JSON: {first['ctx']['error']}")
        place = ".".join(str(step) for step in first["loc"][1:] if "[" not in str(step))
        reason = (
            "this field is not supported"
            if first["type"] == "extra_forbidden"
            else first["msg"].removeprefix("Value error, ")
        )
        given = f", not {first['input']!r:.60}" if first["type"] == "literal_error" else ""
        return _failed(request, 400, f"{place or 'the body'}: {reason}{given}", place or None)

    return _limited(app)


def _failed(request: Request, status: int, message: str, place: str | None = None) -> Response:
    for_openai = request.url.path.startswith("/v1/")
    content = json.dumps(failure(status, message, for_openai, place))  # escaped, since it may quote broken Unicode
    return Response(content, 422 if status == 400 and not for_openai else status, media_type=JSONResponse.media_type)


def _limited(app: ASGIApp) -> ASGIApp:
    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def counted() -> Message:
            nonlocal received_bytes
            received_bytes += len((message := await receive()).get("body", b""))
            if received_bytes > LARGEST_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {format_bytes(LARGEST_BODY_BYTES)}")
            return message

        await app(scope, counted, send)

    return limited
