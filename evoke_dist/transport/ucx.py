"""Blocks over UCX: from the store's arena straight into this side's buffers. gRPC says which, and how large."""

import itertools
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import StoreError
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver
from evoke_dist.transport.ucx_connection import Connection, UcxError, address_towards

_AHEAD = 4  # blocks on their way while one is being checked
_IDLE_LANES = 4
_HANDSHAKE_SECONDS = 20.0  # the store may have to import ucxx first


class _Lane:
    """A connection and its buffers, for one transfer at a time."""

    def __init__(self, channel: Channel) -> None:
        self.connection = Connection(address_towards(channel.address))
        hello = pb.UcxPeer(address=self.connection.address, settings=self.connection.settings)
        try:
            peer: pb.UcxPeer = channel.call("ConnectUcx", hello, _HANDSHAKE_SECONDS)
        except StoreError as error:
            raise UcxError(f"at the store, {error}") from None
        self.connection.connect(peer.address, peer.settings)
        self._id, self._next_tag = peer.connection, secrets.randbits(62)
        self._buffers = [memoryview(bytearray()) for _ in range(_AHEAD)]

    def transfer(self, blocks: int, **fields: Any) -> pb.Transfer:
        """No tag is used twice, so a late block can never be taken for another. Nor can a stranger's: the store
        takes only the tags that it was told of over gRPC, and they cannot be guessed.
        """
        self._next_tag += blocks
        return pb.Transfer(connection=self._id, first_tag=self._next_tag - blocks, **fields)

    def buffer(self, turn: int, size_bytes: int) -> memoryview:
        if len(self._buffers[turn % _AHEAD]) < size_bytes:
            self._buffers[turn % _AHEAD] = memoryview(bytearray(size_bytes))
        return self._buffers[turn % _AHEAD][:size_bytes]


class Ucx:
    name = "ucx"

    def __init__(self, channel: Channel) -> None:
        """Raises UcxError if either end lacks UCX."""
        self._channel = channel
        self._idle = deque([_Lane(channel)])

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        deadline, moved = time.monotonic() + timeout_seconds, []
        with self._lane() as lane:
            transfer = lane.transfer(len(keys), keys=keys)
            locations = self._channel.call("SendBlocks", transfer, timeout_seconds).locations
            found = list(zip(itertools.count(transfer.first_tag), keys, locations))
            moved += [key for _, key, location in found if location.tier and not location.size_bytes]
            coming = [(tag, key, location) for tag, key, location in found if location.size_bytes]
            posted = deque[tuple[Any, memoryview]]()
            for turn, (_, key, location) in enumerate(coming):
                for ahead in range(turn + len(posted), min(turn + _AHEAD, len(coming))):
                    buffer = lane.buffer(ahead, coming[ahead][2].size_bytes)
                    posted.append((lane.connection.receive(buffer, coming[ahead][0]), buffer))
                request, buffer = posted.popleft()
                lane.connection.wait(request, deadline)
                if (payload := unpack(key, buffer)) is not None:
                    deliver(key, wire.TIERS[location.tier], payload)
                else:
                    moved.append(key)
        if moved:
            self._channel.read(moved, deliver, timeout_seconds)

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        with self._lane() as lane:
            transfer = lane.transfer(len(blocks), sizes_bytes=map(len, blocks))
            with self._channel.started("ReceiveBlocks", transfer, timeout_seconds) as ended:
                for request in [
                    lane.connection.send(block, tag) for tag, block in enumerate(blocks, transfer.first_tag)
                ]:
                    lane.connection.wait(request, deadline, ended)
                lane.connection.drive_until(ended)

    @contextmanager
    def _lane(self) -> Iterator[_Lane]:
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = _Lane(self._channel)
        try:
            yield lane
        except BaseException as error:
            lane.connection.close()
            if isinstance(error, StoreError):
                raise UcxError(f"at the store, {error}") from None
            raise
        if len(self._idle) < _IDLE_LANES:
            self._idle.append(lane)
        else:
            lane.connection.close()
