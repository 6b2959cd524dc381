"""A client's connection to one store. It picks the fastest transport, and tracks whether the store responds."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evoke_client.api.results import Tier
from evoke_client.errors import AccessError, DiskError, UnavailableError
from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import node_tls
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver, Transport
from evoke_dist.transport.same_host import SameHost
from evoke_dist.transport.ucx import Ucx
from evoke_dist.transport.ucx_connection import UcxError

QUICK_SECONDS = 2.0  # for a small read that another store can answer too
CONTROL_SECONDS = 5.0
BULK_SECONDS = 60.0
_SECONDS_PER_BLOCK = 0.05
_BACKOFF_SECONDS = 10.0
_RETRY_UCX_SECONDS = 60.0
_log = logging.getLogger(__name__)


class Link:
    def __init__(self, store_id: str, address: str, secret: str, preferred: str, moved_bytes: Counter[str]) -> None:
        """`preferred` is auto, ucx or grpc. Each transfer adds its size to `moved_bytes` under its transport's name."""
        self.store_id = store_id
        self.channel = Channel(address, secret)
        self._preferred, self._moved_bytes = preferred, moved_bytes
        self._transport: Transport = self.channel
        self._transport_name = self.channel.name
        self._connecting = threading.Lock()
        self._reconnect_at = self._skip_until = 0.0

    @property
    def responsive(self) -> bool:
        """False for a while after a failed call. Callers then skip the store, so a dead one costs only one timeout."""
        return time.monotonic() >= self._skip_until

    def call(self, method: str, request: Any, timeout_seconds: float = CONTROL_SECONDS) -> Any:
        with self._tracking_failures():
            return self.channel.call(method, request, timeout_seconds)

    def stream(self, method: str, request: Any, timeout_seconds: float = BULK_SECONDS) -> Iterator[Any]:
        with self._tracking_failures():
            yield from self.channel.stream(method, request, timeout_seconds)

    def read(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        def counted(key: BlockKey, tier: Tier, payload: memoryview) -> None:
            self._moved_bytes[self._transport_name] += len(payload)
            deliver(key, tier, payload)

        self._transfer(len(keys), lambda transport, seconds: transport.read(keys, counted, seconds))

    def write(self, blocks: Sequence[Buffer]) -> None:
        self._transfer(len(blocks), lambda transport, seconds: transport.write(blocks, seconds))
        self._moved_bytes[self._transport_name] += sum(map(len, blocks))

    def close(self) -> None:
        self.channel.close()

    def _transfer(self, blocks: int, move: Callable[[Transport, float], None]) -> None:
        seconds = CONTROL_SECONDS + blocks * _SECONDS_PER_BLOCK
        with self._tracking_failures():
            try:
                return move(self._current_transport(), seconds)
            except UcxError as error:
                self._fall_back(error)
            move(self.channel, seconds)

    def _current_transport(self) -> Transport:
        """Sets up a transport when one is due. Meanwhile, other threads keep using gRPC."""
        if time.monotonic() >= self._reconnect_at and self._connecting.acquire(blocking=False):
            try:
                self._transport = self._connect_fastest()
                self._transport_name, self._reconnect_at = self._transport.name, float("inf")
            finally:
                self._connecting.release()
        return self._transport

    def _connect_fastest(self) -> Transport:
        if self._preferred == "grpc":
            return self.channel
        store: pb.Description = self.call("Describe", pb.Empty())
        if self._preferred == "auto":
            with contextlib.suppress(OSError):
                return SameHost(self.channel, store)
            if self.channel.address.startswith("127."):  # UCX gains little on loopback, and needs Linux
                return self.channel
        return self.channel if node_tls.is_on() else Ucx(self.channel)  # UCX has no encryption

    def _fall_back(self, error: UcxError) -> None:
        name = f"{self.channel.name} ({error})"
        if name != self._transport_name:
            _log.warning("falling back from UCX to gRPC for the store at %s: %s", self.channel.address, str(error))
        self._transport, self._transport_name = self.channel, name
        self._reconnect_at = time.monotonic() + _RETRY_UCX_SECONDS

    @contextlib.contextmanager
    def _tracking_failures(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, DiskError, AccessError):
            self._skip_until = time.monotonic() + _BACKOFF_SECONDS
            raise
        self._skip_until = 0.0
