"""The UCX transport. Blocks go straight from the store's arena into local buffers; gRPC carries keys and sizes."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from evoke_client.errors import StoreError
from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver
from evoke_dist.transport.ucx_connection import Connection, UcxError, address_towards

_PIPELINE_DEPTH = 4  # blocks in flight while one is being verified
_MAX_IDLE_STREAMS = 4
_HANDSHAKE_SECONDS = 20.0  # the store may have to import ucxx first


class _Stream:
    """A UCX connection and its receive buffers. It runs one transfer at a time."""

    def __init__(self, channel: Channel) -> None:
        self.connection = Connection(address_towards(channel.address))
        hello = pb.UcxPeer(address=self.connection.address, settings=self.connection.settings)
        try:
            peer: pb.UcxPeer = channel.call("ConnectUcx", hello, _HANDSHAKE_SECONDS)
        except StoreError as error:
            raise UcxError(f"at the store, {error}") from None
        self.connection.connect(peer.address, peer.settings)
        self._id, self._next_tag = peer.connection, secrets.randbits(62)
        self._buffers = [memoryview(bytearray()) for _ in range(_PIPELINE_DEPTH)]

    def transfer(self, blocks: int, **fields: Any) -> pb.Transfer:
        """Uses fresh random tags, so that the store accepts neither a late block nor one from an unknown peer."""
        self._next_tag += blocks
        return pb.Transfer(connection=self._id, first_tag=self._next_tag - blocks, **fields)

    def buffer(self, index: int, size_bytes: int) -> memoryview:
        slot = index % _PIPELINE_DEPTH
        if len(self._buffers[slot]) < size_bytes:
            self._buffers[slot] = memoryview(bytearray(size_bytes))
        return self._buffers[slot][:size_bytes]


class Ucx:
    name = "ucx"

    def __init__(self, channel: Channel) -> None:
        """Raises UcxError if UCX is not available on both sides."""
        self._channel = channel
        self._idle = deque([_Stream(channel)])

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        deadline, retry = time.monotonic() + timeout_seconds, []
        with self._borrow_stream() as stream:
            transfer = stream.transfer(len(keys), keys=keys)
            locations = self._channel.call("SendBlocks", transfer, timeout_seconds).locations
            found = list(zip(itertools.count(transfer.first_tag), keys, locations))
            retry += [key for _, key, location in found if location.tier and not location.size_bytes]
            incoming = [(tag, key, location) for tag, key, location in found if location.size_bytes]
            posted = deque[tuple[Any, memoryview]]()
            for index, (_, key, location) in enumerate(incoming):
                for ahead in range(index + len(posted), min(index + _PIPELINE_DEPTH, len(incoming))):
                    buffer = stream.buffer(ahead, incoming[ahead][2].size_bytes)
                    posted.append((stream.connection.receive(buffer, incoming[ahead][0]), buffer))
                request, buffer = posted.popleft()
                stream.connection.wait(request, deadline)
                if (payload := unpack(key, buffer)) is not None:
                    deliver(key, wire.TIERS[location.tier], payload)
                else:
                    retry.append(key)
        if retry:
            self._channel.read(retry, deliver, timeout_seconds)

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        with self._borrow_stream() as stream:
            transfer = stream.transfer(len(blocks), sizes_bytes=map(len, blocks))
            with self._channel.started("ReceiveBlocks", transfer, timeout_seconds) as ended:
                sends = [stream.connection.send(block, tag) for tag, block in enumerate(blocks, transfer.first_tag)]
                for request in sends:
                    stream.connection.wait(request, deadline, ended)
                stream.connection.progress_until(ended)

    @contextmanager
    def _borrow_stream(self) -> Iterator[_Stream]:
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = _Stream(self._channel)
        try:
            yield stream
        except BaseException as error:
            stream.connection.close()
            if isinstance(error, StoreError):
                raise UcxError(f"at the store, {error}") from None
            raise
        if len(self._idle) < _MAX_IDLE_STREAMS:
            self._idle.append(stream)
        else:
            stream.connection.close()
