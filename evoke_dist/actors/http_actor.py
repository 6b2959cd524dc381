"""The HTTP server as an actor, on the router's node. It lives as long as the client that started it."""

import contextlib
from collections.abc import Iterator

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_dist.actors.protocol import Handle
from evoke_dist.actors.service import Service, answer
from evoke_dist.errors import EvokeError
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
    def __init__(self, actor: Handle, url: str) -> None:
        self._actor, self.url = actor, url

    def check(self) -> None:
        """Raises UnavailableError if the server has died."""
        answer(self._actor.ping.remote(), "the HTTP server", _START_SECONDS)


@contextlib.contextmanager
def http_server(service: Service, listening: Listening) -> Iterator[Served]:
    placed = NodeAffinitySchedulingStrategy(service.ask_router("node_id"), soft=False)
    actor: Handle = ray.remote(HttpActor).options(num_cpus=0, scheduling_strategy=placed).remote()
    try:
        yield Served(actor, answer(actor.start.remote(service.namespace, listening), "the HTTP server", _START_SECONDS))
    finally:
        if ray.is_initialized():
            with contextlib.suppress(EvokeError):
                answer(actor.close.remote(), "the HTTP server")
            ray.kill(actor)
