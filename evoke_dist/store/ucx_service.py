"""The store's side of UCX transfers."""

import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from evoke_client.errors import StoreError
from evoke_dist.store.tiers.cache import TieredCache
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.ucx_connection import Connection, UcxError

_TRANSFER_SECONDS = 30.0
_CHECKOUT_SECONDS = 2.0
_MAX_IDLE_CONNECTIONS = 256  # a crashed host never closes its connections; a live peer simply reconnects


class UcxService:
    def __init__(self, tiers: TieredCache, host: str) -> None:
        self._tiers, self._host = tiers, host
        self._idle: OrderedDict[str, Connection] = OrderedDict()
        self._checked_in = threading.Condition()
        self._senders = ThreadPoolExecutor(64, "evoke-ucx")

    def connect(self, peer: pb.UcxPeer) -> pb.UcxPeer:
        with self._checked_in:
            abandoned = [self._idle.pop(name) for name in list(self._idle) if not self._idle[name].is_alive()]
        for connection in abandoned:
            connection.close()
        try:
            connection = Connection(self._host)
            connection.connect(peer.address, peer.settings)
        except UcxError as error:
            raise StoreError(str(error)) from None
        self._check_in(name := uuid.uuid4().hex, connection)
        return pb.UcxPeer(address=connection.address, settings=connection.settings, connection=name)

    def send(self, transfer: pb.Transfer, found: pb.Locations) -> None:
        """Sends in the background. Blocks are not pinned: the reader's checksum detects one that was overwritten."""
        self._senders.submit(self._send, transfer, found, self._check_out(transfer.connection))

    def receive(self, transfer: pb.Transfer) -> None:
        buffer = memoryview(bytearray(max(transfer.sizes_bytes, default=0)))
        with self._using(transfer.connection, connection := self._check_out(transfer.connection)):
            for tag, size in enumerate(transfer.sizes_bytes, transfer.first_tag):
                connection.wait(connection.receive(buffer[:size], tag), time.monotonic() + _TRANSFER_SECONDS)
                self._tiers.put(buffer[:size])

    def close(self) -> None:
        self._senders.shutdown()
        while self._idle:
            self._idle.popitem()[1].close()

    def _send(self, transfer: pb.Transfer, found: pb.Locations, connection: Connection) -> None:
        """On failure the connection is closed, which tells the reader that the transfer failed."""
        with self._using(transfer.connection, connection):
            requests = [
                connection.send(self._tiers.warm.arena[location.offset :][: location.size_bytes], tag)
                for tag, location in enumerate(found.locations, transfer.first_tag)
                if location.size_bytes
            ]
            for request in requests:
                connection.wait(request, time.monotonic() + _TRANSFER_SECONDS)

    def _check_out(self, name: str) -> Connection:
        with self._checked_in:  # the reader may ask again just before its last transfer checks the connection in
            if not self._checked_in.wait_for(lambda: name in self._idle, _CHECKOUT_SECONDS):
                raise StoreError(f"there is no UCX connection {name!r}: it was closed, so connect again")
            return self._idle.pop(name)

    @contextmanager
    def _using(self, name: str, connection: Connection) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            connection.close()
            if isinstance(error, UcxError):
                raise StoreError(str(error)) from None
            raise
        self._check_in(name, connection)

    def _check_in(self, name: str, connection: Connection) -> None:
        with self._checked_in:
            self._idle[name] = connection
            if len(self._idle) > _MAX_IDLE_CONNECTIONS:
                self._idle.popitem(last=False)[1].close()
            self._checked_in.notify_all()
