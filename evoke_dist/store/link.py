"""An engine's connection to one store: the fastest transport that works, and a memory of its silences."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import UnavailableError
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver, Transport
from evoke_dist.transport.same_host import SameHost

CONTROL_SECONDS = 5.0
BULK_SECONDS = 60.0
_SECONDS_PER_BLOCK = 0.05
_SHUN_SECONDS = 10.0


class Link:
    def __init__(self, store_id: str, address: str) -> None:
        self.store_id = store_id
        self.channel = Channel(address)
        self.transport: Transport | None = None
        self._shunned_until = 0.0

    @property
    def responsive(self) -> bool:
        """False for a while after a call went unanswered, so that one silent store costs one deadline."""
        return time.monotonic() >= self._shunned_until

    def call(self, method: str, request: Any, timeout_seconds: float = CONTROL_SECONDS) -> Any:
        with self._watched():
            return self.channel.call(method, request, timeout_seconds)

    def stream(self, method: str, request: Any) -> Iterator[Any]:
        with self._watched():
            yield from self.channel.stream(method, request, BULK_SECONDS)

    def read(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        self._transfer(len(keys), lambda transport, seconds: transport.read(keys, deliver, seconds))

    def write(self, blocks: Sequence[Buffer]) -> None:
        self._transfer(len(blocks), lambda transport, seconds: transport.write(blocks, seconds))

    def close(self) -> None:
        self.channel.close()

    def _transfer(self, blocks: int, move: Callable[[Transport, float], None]) -> None:
        with self._watched():
            self.transport = self.transport or self._fastest()
            move(self.transport, CONTROL_SECONDS + blocks * _SECONDS_PER_BLOCK)

    def _fastest(self) -> Transport:
        store: pb.Description = self.call("Describe", pb.Empty())
        with contextlib.suppress(OSError):
            return SameHost(self.channel, store)
        return self.channel

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError:
            self._shunned_until = time.monotonic() + _SHUN_SECONDS
            raise
        self._shunned_until = 0.0
