"""The HTTP server as an actor, on the router's node. It lives as long as the client that started it."""

import contextlib
from collections.abc import Iterator, Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_dist.actors.protocol import Handle
from evoke_dist.actors.service import Service, answer
from evoke_dist.config import split_address
from evoke_dist.errors import EvokeError, InputError
from evoke_dist.serving.server import HttpServer, Listening

_START_SECONDS = 180.0


class HttpActor:
    def start(self, namespace: str, listening: Listening) -> str:
        self._server = HttpServer(Service(namespace), listening)
        return self._server.url

    def close(self) -> None:
        self._server.close()

    def ping(self) -> None:
        pass


class Served:
    def __init__(self, service: Service, actor: Handle, url: str, grpc_address: str | None) -> None:
        self._service, self._actor, self.url, self.grpc_address = service, actor, url, grpc_address

    def check(self) -> None:
        """Raises UnavailableError if the server has died. A router that was restarted is told to listen again."""
        with self._service.calling():
            answer(self._actor.ping.remote(), "the HTTP server", _START_SECONDS)
        if self.grpc_address:
            self._service.ask_router("inspection", "listen", *split_address(self.grpc_address, 0))


@contextlib.contextmanager
def http_server(service: Service, listening: Listening, grpc_ports: Sequence[int]) -> Iterator[Served]:
    """Inspection listens on the first of the ports that is free, if there are any."""
    placed = NodeAffinitySchedulingStrategy(service.ask_router("node_id"), soft=False)
    actor: Handle = ray.remote(HttpActor).options(num_cpus=0, scheduling_strategy=placed).remote()
    grpc_address = None
    try:
        url = answer(actor.start.remote(service.namespace, listening), "the HTTP server", _START_SECONDS)
        for port in grpc_ports:
            try:
                grpc_address = service.ask_router("inspection", "listen", listening.host, port)
                break
            except InputError:
                if port == grpc_ports[-1]:
                    raise
        yield Served(service, actor, url, grpc_address)
    finally:
        if ray.is_initialized():
            with contextlib.suppress(EvokeError), service.calling():
                with contextlib.suppress(EvokeError):
                    answer(actor.close.remote(), "the HTTP server")
                ray.kill(actor)
                if grpc_address:
                    service.ask_router("inspection", "stop_listening", grpc_address)
