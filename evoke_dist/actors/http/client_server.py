"""The HTTP server as an actor, on the router's node. It lives as long as the client that started it."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import ray
from ray.actor import ActorProxy
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_dist.actors.import_path import actor_environment
from evoke_dist.actors.remote import get, get_first, kill, remote_method
from evoke_dist.actors.service import Service
from evoke_dist.config import split_address
from evoke_dist.errors import EvokeError, InputError
from evoke_dist.serving.server import HttpServer, Listening
from evoke_dist.telemetry.journal import Journal

_PING_SECONDS, _FORWARD_SECONDS = 180.0, 1.0
_MAX_WARNINGS = 100
_log = logging.getLogger(__name__)


class HttpActor:
    @remote_method
    def start(self, namespace: str, listening: Listening) -> str:
        self._service = Service(namespace)
        self._journal, self._warnings, self._closed = Journal(), deque[str](maxlen=_MAX_WARNINGS), threading.Event()
        self._server = HttpServer(self._service, listening)
        threading.Thread(target=self._forward_events, name="evoke-events", daemon=True).start()
        return self._server.url

    @remote_method
    def close(self) -> None:
        self._closed.set()
        self._server.close()
        self._service.close()

    @remote_method
    def take_warnings(self) -> list[str]:
        return [self._warnings.popleft() for _ in range(len(self._warnings))]

    def _forward_events(self) -> None:
        while not self._closed.wait(_FORWARD_SECONDS):
            if entries := self._journal.take():
                self._warnings += (entry.message for entry in entries if entry.level != "info")
                with contextlib.suppress(EvokeError):
                    self._service.record_events(entries)


class Served:
    def __init__(self, service: Service, actor: ActorProxy[HttpActor], url: str, grpc_address: str | None) -> None:
        self._service, self._actor, self.url, self.grpc_address = service, actor, url, grpc_address

    def check(self) -> None:
        """Logs the server's warnings, or raises UnavailableError if it has died. A restarted router listens again."""
        with self._service.guard():
            for warning in get(self._actor.take_warnings.remote(), "the HTTP server", _PING_SECONDS):
                _log.warning(warning)
        if self.grpc_address:
            _listen(self._service, *split_address(self.grpc_address, 0))


@contextlib.contextmanager
def http_server(service: Service, listening: Listening, grpc_ports: Sequence[int]) -> Iterator[Served]:
    """If any `grpc_ports` are given, inspection listens on the first that is free."""
    placed = NodeAffinitySchedulingStrategy(service.ask_router(lambda router: router.node_id.remote()), soft=False)
    configured = ray.remote(HttpActor).options(num_cpus=0, scheduling_strategy=placed, runtime_env=actor_environment())
    actor: ActorProxy[HttpActor] = configured.remote()
    grpc_address = None
    try:
        url = get_first(actor.start.remote(service.namespace, listening), "the HTTP server")
        for port in grpc_ports:
            try:
                grpc_address = _listen(service, listening.host, port)
                break
            except InputError:
                if port == grpc_ports[-1]:
                    raise
        yield Served(service, actor, url, grpc_address)
    finally:
        if ray.is_initialized():
            with contextlib.suppress(EvokeError), service.guard():
                with contextlib.suppress(EvokeError):
                    get(actor.close.remote(), "the HTTP server")
                kill(actor)
                if grpc_address:
                    service.ask_router(lambda router: router.stop_listening.remote(grpc_address))


def _listen(service: Service, host: str, port: int) -> str:
    return service.ask_router(lambda router: router.listen.remote(host, port))
