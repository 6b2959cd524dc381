"""An HTTP server as a Ray actor. Any server of a service can continue any conversation."""

import contextlib
import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import ray

from evoke_client.api.calls import DescribeService
from evoke_client.api.requests import DEFAULT_TENANT
from evoke_client.errors import EvokeError
from evoke_dist.actors.protocol import Deployment, GetDeployment, HttpState
from evoke_dist.actors.remote import remote_method
from evoke_dist.actors.service import Service
from evoke_dist.config import HTTP_PORT, Settings, split_address
from evoke_dist.telemetry.journal import Journal

_KEYS_SECONDS = 2.0
_log = logging.getLogger(__name__)


class HttpActor:
    def __init__(self, deployment: Deployment) -> None:
        deployment.set_up_imports()
        self._access = deployment.access
        self._follows_keys = deployment.keys_path is not None
        self._closing = threading.Event()
        self._service = Service(deployment.namespace)
        self._journal = Journal()
        self._state = HttpState()
        self._close_server: Callable[[], None] | None = None
        self._starting = threading.Thread()

    @remote_method
    def sync(self, settings: Settings) -> HttpState:
        """Starts the server in the background, and starts it again after a failure such as a port in use."""
        state = self._state
        if not self._starting.is_alive() and not self._close_server:
            self._starting = threading.Thread(target=self._start, args=(settings,), name="evoke-start", daemon=True)
            self._starting.start()
        return replace(state, entries=self._journal.take())

    @remote_method
    def close(self) -> None:
        self._closing.set()
        if self._close_server:
            self._close_server()
        self._service.close()

    def _start(self, settings: Settings) -> None:
        try:
            self._state = HttpState(self._serve(settings), ray.util.get_node_ip_address())
        except EvokeError as error:
            self._state = HttpState(error=error)
        except Exception as error:
            _log.exception("the HTTP server did not start")
            self._state = HttpState(error=EvokeError(f"the HTTP server did not start: {type(error).__name__}: {error}"))

    def _serve(self, settings: Settings) -> str:
        # These are imported here because the router and clients import this module, and FastAPI is slow to import.
        from evoke_dist.serving.running import Defaults
        from evoke_dist.serving.server import HttpServer, Listening

        self._service.wait_until_ready(lambda _: None)
        engine = self._service.submit(DescribeService(DEFAULT_TENANT)).result().engines[0]
        defaults = Defaults(
            settings.budget, settings.policy, settings.codec, engine.sampling_defaults, settings.default_max_tokens
        )
        host, port = split_address(settings.http_address or "", HTTP_PORT)
        listening = Listening(host, port, settings.idle_seconds, defaults, settings.cors_origins)
        if self._follows_keys:
            self._fetch_keys()
        server = HttpServer(self._service.submit, self._access, listening)
        if self._follows_keys:
            threading.Thread(target=self._follow_keys, name="evoke-keys", daemon=True).start()
        self._close_server = server.close
        return server.url

    def _fetch_keys(self) -> None:
        self._access.callers = self._service.submit(GetDeployment()).result().access.callers

    def _follow_keys(self) -> None:
        while not self._closing.wait(_KEYS_SECONDS):
            with contextlib.suppress(EvokeError):  # the router is away
                self._fetch_keys()
