"""An HTTP server on the router's node that lives as long as the client that started it."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

import ray
from ray.actor import ActorProxy
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_client.errors import EvokeError, InputError, UnavailableError
from evoke_client.retries import Backoff
from evoke_dist.actors.http.actor import HttpActor
from evoke_dist.actors.import_path import actor_environment
from evoke_dist.actors.protocol import GetDeployment, GetNodeId, HttpState, Listen, RecordEvents, StopListening
from evoke_dist.actors.remote import get, get_first, kill
from evoke_dist.actors.service import Service
from evoke_dist.config import HTTP_PORT, Settings, join_address, split_address

_TEND_SECONDS = 1.0
_STARTING_SECONDS = 0.05
_STOP_SECONDS = 5.0
_log = logging.getLogger(__name__)


class Served:
    """Keeps the server and inspection at their ports, after Ray has restarted the actor or the router."""

    def __init__(
        self, service: Service, actor: ActorProxy[HttpActor], settings: Settings, grpc_ports: Sequence[int]
    ) -> None:
        self._service = service
        self._actor = actor
        self._error: EvokeError | None = None
        self._stopping = threading.Event()
        while not (state := self._heard(get_first(actor.sync.remote(settings), "the HTTP server"))).url:
            time.sleep(_STARTING_SECONDS)
        self.url = state.url
        host = split_address(settings.http_address or "", HTTP_PORT)[0]
        port = int(self.url.rpartition(":")[2])
        self._settings = settings.model_copy(update={"http_address": join_address(host, port)})
        self.grpc_address = self._listen(host, grpc_ports)
        self._thread = threading.Thread(target=self._keep_serving, name="evoke-served", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raises if the server has ended, and could not be started again."""
        if self._error:
            raise self._error

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_STOP_SECONDS)
        if self.grpc_address:
            with contextlib.suppress(EvokeError):
                self._service.submit(StopListening(self.grpc_address)).result()

    def _listen(self, host: str, ports: Sequence[int]) -> str | None:
        """Serves inspection at the first of these ports that is free."""
        for port in ports[:-1]:
            with contextlib.suppress(InputError):
                return self._service.submit(Listen(host, port)).result()
        return self._service.submit(Listen(host, ports[-1])).result() if ports else None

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
            self._heard(get(self._actor.sync.remote(self._settings), "the HTTP server"))
        if self.grpc_address and not self._stopping.is_set():
            self._service.submit(Listen(*split_address(self.grpc_address, 0))).result()

    def _heard(self, state: HttpState) -> HttpState:
        if state.error:
            raise state.error
        for entry in state.entries:
            if entry.level != "info":
                _log.warning(entry.message)
        if state.entries:
            self._service.submit(RecordEvents(list(state.entries))).result()
        return state


@contextlib.contextmanager
def http_server(service: Service, settings: Settings, grpc_ports: Sequence[int]) -> Iterator[Served]:
    """Serves at the settings' `http_address`, and with their defaults for sessions."""
    configured = ray.remote(HttpActor).options(
        num_cpus=0,
        max_restarts=-1,
        enable_task_events=False,
        scheduling_strategy=NodeAffinitySchedulingStrategy(service.submit(GetNodeId()).result(), soft=False),
        runtime_env=actor_environment(),
    )
    actor: ActorProxy[HttpActor] = configured.remote(service.submit(GetDeployment()).result())
    try:
        with contextlib.closing(Served(service, actor, settings, grpc_ports)) as served:
            yield served
    finally:
        if ray.is_initialized():
            with contextlib.suppress(EvokeError), service.guard():
                with contextlib.suppress(EvokeError):
                    get(actor.close.remote(), "the HTTP server")
                kill(actor)
