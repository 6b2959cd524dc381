"""The store's end of UCX transfers. Each runs in the gRPC call that asked for it, and ends with it."""

import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from evoke_dist.errors import StoreError
from evoke_dist.store.tiers import Tiers
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.ucx_connection import Connection, UcxError

_TRANSFER_SECONDS = 30.0
_IDLE_CONNECTIONS = 256  # engines do not say goodbye; one whose connection has gone makes another


class UcxService:
    def __init__(self, tiers: Tiers, host: str) -> None:
        self._tiers, self._host = tiers, host
        self._idle: OrderedDict[str, Connection] = OrderedDict()
        self._lock = threading.Lock()

    def connect(self, peer: pb.UcxPeer) -> pb.UcxPeer:
        try:
            connection = Connection(self._host)
            connection.connect(peer.address, peer.settings)
        except UcxError as error:
            raise StoreError(str(error)) from None
        self._keep(name := uuid.uuid4().hex, connection)
        return pb.UcxPeer(address=connection.address, settings=connection.settings, connection=name)

    def send(self, transfer: pb.Transfer, found: pb.Locations) -> Iterator[pb.Locations]:
        """Nothing is pinned. If a block is overwritten on the way, the reader's checksum shows it."""
        with self._using(transfer.connection) as connection:
            requests = [
                connection.send(self._tiers.warm.arena[location.offset :][: location.size_bytes], tag)
                for tag, location in enumerate(found.locations, transfer.first_tag)
                if location.size_bytes
            ]
            yield found
            for request in requests:
                connection.wait(request, time.monotonic() + _TRANSFER_SECONDS)

    def receive(self, transfer: pb.Transfer) -> None:
        buffer = memoryview(bytearray(max(transfer.sizes_bytes, default=0)))
        with self._using(transfer.connection) as connection:
            for tag, size in enumerate(transfer.sizes_bytes, transfer.first_tag):
                connection.wait(connection.receive(buffer[:size], tag), time.monotonic() + _TRANSFER_SECONDS)
                self._tiers.put(buffer[:size])

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    @contextmanager
    def _using(self, name: str) -> Iterator[Connection]:
        with self._lock:
            connection = self._idle.pop(name, None)
        if connection is None:
            raise StoreError("the UCX connection is not known")
        try:
            yield connection
        except BaseException as error:
            connection.close()
            if isinstance(error, UcxError):
                raise StoreError(str(error)) from None
            raise
        self._keep(name, connection)

    def _keep(self, name: str, connection: Connection) -> None:
        with self._lock:
            self._idle[name] = connection
            if len(self._idle) > _IDLE_CONNECTIONS:
                self._idle.popitem(last=False)[1].close()
