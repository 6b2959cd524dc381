"""An HTTP server as a Ray actor. Any server of a service can continue any conversation."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import ray

from evoke_client.api.calls import DescribeService
from evoke_client.api.requests import DEFAULT_TENANT
from evoke_client.errors import EvokeError
from evoke_dist.actors.protocol import Deployment, HttpState
from evoke_dist.actors.remote import remote_method
from evoke_dist.actors.service import Service
from evoke_dist.config import HTTP_PORT, Settings, split_address
from evoke_dist.telemetry.journal import Journal

_log = logging.getLogger(__name__)


class HttpActor:
    def __init__(self, deployment: Deployment) -> None:
        deployment.set_up_imports()
        self._access = deployment.access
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
        server = HttpServer(self._service.submit, self._access, listening)
        self._close_server = server.close
        return server.url
