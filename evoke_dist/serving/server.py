"""The HTTP server, its health, stores and metrics routes, and its error responses."""

import ipaddress
import logging
import socket
import tempfile
import threading
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from evoke_client.api import limits
from evoke_client.api.calls import DescribeService
from evoke_client.api.requests import DEFAULT_TENANT
from evoke_client.api.results import EngineInfo
from evoke_client.errors import EvokeError, InputError, UnavailableError
from evoke_dist.api.internal import CheckHealth, ListStores, Metrics, Submit
from evoke_dist.config import join_address
from evoke_dist.policies import make_policy
from evoke_dist.serving import calls, sessions
from evoke_dist.serving.access import Access
from evoke_dist.serving.chat import Chats
from evoke_dist.serving.conversations import Conversations
from evoke_dist.serving.dialects import anthropic, models, openai_chat, openai_completions, responses, tgi
from evoke_dist.serving.errors import failed, refusal
from evoke_dist.serving.files import KeptFiles
from evoke_dist.serving.guard import Guard
from evoke_dist.serving.metrics import HttpMetrics
from evoke_dist.serving.running import Defaults

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Listening:
    host: str = "127.0.0.1"
    port: int = 8000
    idle_seconds: float = 86_400
    defaults: Defaults = field(default_factory=Defaults)
    cors_origins: tuple[str, ...] = ()


class HttpServer:
    def __init__(self, submit: Submit, access: Access, listening: Listening) -> None:
        """Accepts requests as soon as it returns."""
        host = listening.host
        access.check_host(host)
        conversations = {tenant: Conversations(submit, tenant, listening.idle_seconds) for tenant in access.tenants}
        app = _app(submit, access, conversations, listening)
        if origins := listening.cors_origins:  # outermost, since a browser's preflight request has no API key
            app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
        config = _config(app, access)
        try:
            bound = socket.create_server(
                (host, listening.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{listening.port}: {error.strerror}") from None
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http{'s' * bool(access.certificate)}://{join_address(host, bound.getsockname()[1])}"
        self._server, self._closing = uvicorn.Server(config), threading.Event()
        self._thread = threading.Thread(target=self._server.run, args=([bound],), name="evoke-http", daemon=True)
        self._thread.start()

        def expire() -> None:
            while not self._closing.wait(min(listening.idle_seconds / 4, 60)):
                for own in conversations.values():
                    own.expire()

        threading.Thread(target=expire, name="evoke-expire", daemon=True).start()

    def close(self) -> None:
        self._closing.set()
        self._server.should_exit = True
        self._thread.join(2 * _GRACE_SECONDS)


def _app(submit: Submit, access: Access, conversations: dict[str, Conversations], listening: Listening) -> ASGIApp:
    defaults = listening.defaults
    app = FastAPI(title="EVOKE", openapi_url=None)
    engine = submit(DescribeService(DEFAULT_TENANT)).result().engines[0]
    chats, files = Chats(submit, conversations), {tenant: KeptFiles() for tenant in conversations}
    apis = [dialect.routes(chats, files, defaults, engine.model) for dialect in (openai_chat, responses, anthropic)]
    apis += openai_completions.routes(submit, defaults, engine.model), tgi.routes(submit, defaults, engine)
    apis.append(models.routes(engine.model, _context_tokens(defaults, engine), defaults.max_tokens))
    apis.append(sessions.routes(submit, conversations, defaults))
    apis.append(calls.routes(submit, conversations, defaults))
    for api in apis:
        app.include_router(api)

    @app.get("/health")
    def health() -> dict[str, str]:
        found = submit(CheckHealth()).result()
        return _status(found.opens_named_sessions, found.problem)

    @app.get("/ready")
    def ready() -> dict[str, str]:
        found = submit(CheckHealth()).result()
        return _status(found.takes_turns, found.problem)

    @app.get("/stores")
    def stores(request: Request) -> dict[str, Any]:
        request.state.caller.require_admin()
        found = submit(ListStores()).result()
        is_remote = request.client and not ipaddress.ip_address(request.client.host).is_loopback
        if is_remote and any(address.startswith("127.") for address in found.addresses.values()):
            raise InputError(
                "this service's store listens only on its own host: run the engine there, or use `evoke deploy`"
            )
        return vars(found)

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        request.state.caller.require_admin()
        return Response(submit(Metrics()).result() + measured.exposition(), media_type=_METRICS_TYPE)

    @app.exception_handler(EvokeError)
    def refused(request: Request, error: EvokeError) -> Response:
        return refusal(request, error)

    @app.exception_handler(HTTPException)
    def no_route(request: Request, error: HTTPException) -> Response:
        return failed(request, error.status_code, f"{request.method} {request.url.path}: {error.detail}")

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> Response:
        first = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union's errors, the one that got furthest
        if first["type"] == "json_invalid":
            return failed(request, 400, f"the body is not valid JSON: {first['ctx']['error']}")
        place = ".".join(str(step) for step in first["loc"][1:] if "[" not in str(step) and step != "str")
        reason = (
            "this field is not supported"
            if first["type"] == "extra_forbidden"
            else first["msg"].removeprefix("Value error, ")
        )
        given = f", not {first['input']!r:.60}" if first["type"] == "literal_error" else ""
        return failed(
            request,
            413 if first["type"] == "too_long" and place == "messages" else 400,
            f"{place or 'the body'}: {reason}{given}",
            place or None,
        )

    guarded = Guard(app, access, listening.host, listening.cors_origins)
    measured = HttpMetrics(guarded, [*app.routes, *(route for api in apis for route in api.routes)])
    return measured


def _status(passes: bool, problem: str) -> dict[str, str]:
    if not passes:
        raise UnavailableError(f"the service is not ready: {problem}")
    return {"status": "degraded", "problem": problem} if problem else {"status": "ok"}


def _context_tokens(defaults: Defaults, engine: EngineInfo) -> int:
    """The longest history that a request can have. Only a policy that evicts nothing is bound by the model's window."""
    if defaults.policy and not make_policy(defaults.policy).bounded:
        return min(engine.window_tokens, engine.hot_capacity_tokens)
    return limits.SESSION_TOKENS


def _config(app: ASGIApp, access: Access) -> uvicorn.Config:
    """Python's ssl takes a certificate only from a file."""
    with tempfile.NamedTemporaryFile() as pem:
        pem.write(access.certificate + b"\n" + access.private_key)
        pem.flush()
        config = uvicorn.Config(
            app,
            log_level=logging.ERROR,
            loop="asyncio",
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=pem.name if access.certificate else None,
        )
        config.load()
    return config
