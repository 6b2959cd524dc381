"""An HTTP server that the router keeps running on a node. Any replica can continue any conversation."""

import logging
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from evoke_dist.actors.protocol import Deployment, HttpState
from evoke_dist.actors.remote import remote_method
from evoke_dist.config import HTTP_PORT, split_address
from evoke_dist.errors import EvokeError
from evoke_dist.telemetry.journal import Journal

if TYPE_CHECKING:
    from evoke_dist.serving.server import HttpServer

_log = logging.getLogger(__name__)


class HttpReplica:
    def __init__(self, deployment: Deployment) -> None:
        deployment.set_up_imports()
        self._deployment, self._journal, self._state = deployment, Journal(), HttpState()
        self._server: HttpServer | None = None
        self._starting = threading.Thread()

    @remote_method
    def sync(self, service_is_ready: bool) -> HttpState:
        """Starts the server in the background, and starts it again after a failure such as a port in use."""
        if service_is_ready and not self._server and not self._starting.is_alive():
            self._starting = threading.Thread(target=self._start, name="evoke-http-start", daemon=True)
            self._starting.start()
        return replace(self._state, entries=self._journal.take())

    @remote_method
    def close(self) -> None:
        if self._server:
            self._server.close()

    def _start(self) -> None:
        # These are imported here because the router imports this module, and FastAPI is slow to import.
        from evoke_dist.actors.service import Service
        from evoke_dist.serving.backend import Defaults
        from evoke_dist.serving.server import HttpServer, Listening

        settings, service = self._deployment.settings, Service(self._deployment.namespace)
        host, port = split_address(settings.http_address or "", HTTP_PORT)
        try:
            defaults = Defaults(settings.budget, settings.policy, settings.codec, service.sampling_defaults)
            self._server = HttpServer(
                service, Listening(host, port, settings.idle_seconds, defaults, settings.cors_origins)
            )
            self._state = HttpState(self._server.url.replace("//0.0.0.0:", f"//{ray.util.get_node_ip_address()}:"))
        except EvokeError as error:
            self._state = HttpState(error=error)
