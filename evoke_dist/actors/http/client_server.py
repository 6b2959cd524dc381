"""The HTTP server as an actor, on the router's node. It lives as long as the client that started it."""

import contextlib
import dataclasses
import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import ray
from ray.actor import ActorProxy
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_dist.actors.engine_client import Backoff
from evoke_dist.actors.import_path import actor_environment
from evoke_dist.actors.remote import get, get_first, kill, remote_method
from evoke_dist.actors.service import Service
from evoke_dist.config import split_address
from evoke_dist.errors import EvokeError, InputError, UnavailableError
from evoke_dist.serving.server import HttpServer, Listening
from evoke_dist.telemetry.journal import Journal

_TEND_SECONDS = 2.0
_STOP_SECONDS = 5.0
_FORWARD_SECONDS = 1.0
_MAX_WARNINGS = 100
_log = logging.getLogger(__name__)


class HttpActor:
    def __init__(self, namespace: str) -> None:
        self._service = Service(namespace)
        self._journal = Journal()
        self._warnings = deque[str](maxlen=_MAX_WARNINGS)
        self._closed = threading.Event()
        self._server: HttpServer | None = None
        threading.Thread(target=self._forward_events, name="evoke-events", daemon=True).start()

    @remote_method
    def serve(self, listening: Listening) -> str:
        """Starts the server unless it runs, and returns its URL."""
        if not self._server:
            self._service.wait_until_ready(lambda _: None)
            self._server = HttpServer(self._service, listening)
        return self._server.url

    @remote_method
    def close(self) -> None:
        self._closed.set()
        if self._server:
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
    """Keeps the server and inspection at their ports, after Ray has restarted the actor or the router."""

    def __init__(
        self, service: Service, actor: ActorProxy[HttpActor], listening: Listening, url: str, grpc_address: str | None
    ) -> None:
        self.url = url
        self.grpc_address = grpc_address
        self._service = service
        self._actor = actor
        self._listening = dataclasses.replace(listening, port=int(url.rpartition(":")[2]))
        self._error: EvokeError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_serving, name="evoke-served", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises if the server has ended, and could not be started again."""
        if self._error:
            raise self._error

    def _stop_tending(self) -> None:
        self._stopping.set()
        self._thread.join(_STOP_SECONDS)

    def _keep_serving(self) -> None:
        backoff = Backoff()
        try:
            while not self._stopping.wait(_TEND_SECONDS):
                try:
                    self._tend()
                    backoff = Backoff()
                except UnavailableError as error:
                    self._stopping.wait(backoff.delay_after(error))
        except EvokeError as error:
            self._error = error

    def _tend(self) -> None:
        with self._service.guard():
            get(self._actor.serve.remote(self._listening), "the HTTP server")
            for warning in get(self._actor.take_warnings.remote(), "the HTTP server"):
                _log.warning(warning)
        if self.grpc_address and not self._stopping.is_set():
            _listen(self._service, *split_address(self.grpc_address, 0))


@contextlib.contextmanager
def http_server(service: Service, listening: Listening, grpc_ports: Sequence[int]) -> Iterator[Served]:
    """If any `grpc_ports` are given, inspection listens on the first that is free."""
    placed = NodeAffinitySchedulingStrategy(service.ask_router(lambda router: router.node_id.remote()), soft=False)
    configured = ray.remote(HttpActor).options(
        num_cpus=0,
        max_restarts=-1,
        enable_task_events=False,
        scheduling_strategy=placed,
        runtime_env=actor_environment(),
    )
    actor: ActorProxy[HttpActor] = configured.remote(service.namespace)
    grpc_address = None
    try:
        url = get_first(actor.serve.remote(listening), "the HTTP server")
        for port in grpc_ports:
            try:
                grpc_address = _listen(service, listening.host, port)
                break
            except InputError:
                if port == grpc_ports[-1]:
                    raise
        served = Served(service, actor, listening, url, grpc_address)
        try:
            yield served
        finally:
            served._stop_tending()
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
