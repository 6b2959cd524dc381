"""A connection to one store: the fastest transport that works, and a memory of its silences."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evoke_dist.api.results import Tier
from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import AccessError, DiskError, UnavailableError
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver, Transport
from evoke_dist.transport.same_host import SameHost
from evoke_dist.transport.ucx import Ucx
from evoke_dist.transport.ucx_connection import UcxError

CONTROL_SECONDS = 5.0
BULK_SECONDS = 60.0
_SECONDS_PER_BLOCK = 0.05
_SHUN_SECONDS = 10.0
_RETRY_UCX_SECONDS = 60.0
_log = logging.getLogger(__name__)


class Link:
    def __init__(self, store_id: str, address: str, secret: str, preferred: str, moved_bytes: Counter[str]) -> None:
        """`preferred` is auto, ucx or grpc. What travels is added to `moved_bytes`, by transport."""
        self.store_id = store_id
        self.channel = Channel(address, secret)
        self._preferred, self._moved_bytes = preferred, moved_bytes
        self._transport: Transport = self.channel
        self._name = self.channel.name
        self._choosing = threading.Lock()
        self._chosen_until = self._shunned_until = 0.0

    @property
    def responsive(self) -> bool:
        """False for a while after a call went unanswered, so that one silent store costs one deadline."""
        return time.monotonic() >= self._shunned_until

    def call(self, method: str, request: Any, timeout_seconds: float = CONTROL_SECONDS) -> Any:
        with self._watched():
            return self.channel.call(method, request, timeout_seconds)

    def stream(self, method: str, request: Any, timeout_seconds: float = BULK_SECONDS) -> Iterator[Any]:
        with self._watched():
            yield from self.channel.stream(method, request, timeout_seconds)

    def read(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        def counted(key: BlockKey, tier: Tier, payload: memoryview) -> None:
            self._moved_bytes[self._name] += len(payload)
            deliver(key, tier, payload)

        self._transfer(len(keys), lambda transport, seconds: transport.read(keys, counted, seconds))

    def write(self, blocks: Sequence[Buffer]) -> None:
        self._transfer(len(blocks), lambda transport, seconds: transport.write(blocks, seconds))
        self._moved_bytes[self._name] += sum(map(len, blocks))

    def close(self) -> None:
        self.channel.close()

    def _transfer(self, blocks: int, move: Callable[[Transport, float], None]) -> None:
        seconds = CONTROL_SECONDS + blocks * _SECONDS_PER_BLOCK
        with self._watched():
            try:
                return move(self._choose(), seconds)
            except UcxError as error:
                self._fall_back(error)
            move(self.channel, seconds)

    def _choose(self) -> Transport:
        """While one transfer is setting a transport up, the others use gRPC."""
        if time.monotonic() >= self._chosen_until and self._choosing.acquire(blocking=False):
            try:
                self._transport = self._fastest()
                self._name, self._chosen_until = self._transport.name, float("inf")
            finally:
                self._choosing.release()
        return self._transport

    def _fastest(self) -> Transport:
        if self._preferred == "grpc":
            return self.channel
        store: pb.Description = self.call("Describe", pb.Empty())
        if self._preferred == "auto":
            with contextlib.suppress(OSError):
                return SameHost(self.channel, store)
            if self.channel.address.startswith("127."):  # UCX would gain little, and is Linux's alone
                return self.channel
        return Ucx(self.channel)

    def _fall_back(self, error: UcxError) -> None:
        name = f"{self.channel.name} ({error})"
        if name != self._name:
            _log.warning("gRPC carries the blocks of the store at %s: %s", self.channel.address, error)
        self._transport, self._name = self.channel, name
        self._chosen_until = time.monotonic() + _RETRY_UCX_SECONDS

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, DiskError, AccessError):
            self._shunned_until = time.monotonic() + _SHUN_SECONDS
            raise
        self._shunned_until = 0.0
