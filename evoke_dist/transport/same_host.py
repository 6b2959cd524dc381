"""Moves blocks straight in and out of the warm arena of a store on this host. gRPC only says where they lie."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver

_ARENA_SHARES = 16


class SameHost:
    name = "shared memory"

    def __init__(self, channel: Channel, store: pb.Description) -> None:
        """Raises OSError unless the store runs on this host, as this user."""
        if not store.arena_path or os.readlink(store.arena_path) != store.arena_name:
            raise OSError("the store's arena is not on this host")
        self._channel, self._arena_bytes = channel, store.warm.limit_bytes
        self._buffers = deque[bytearray](maxlen=4)
        # Read, not mapped: mapped pages would count as this process's memory.
        self._arena = open(store.arena_path, "r+b", buffering=0)  # noqa: SIM115

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None:
        if not self._has_room_for(blocks):
            return self._channel.write(blocks, timeout_seconds)
        reserved = self._channel.call("ReserveBlocks", pb.Transfer(sizes_bytes=map(len, blocks)), timeout_seconds)
        by_ticket = {}
        for block, location in zip(blocks, reserved.locations, strict=True):
            by_ticket[location.ticket] = block
            if location.size_bytes:
                os.pwrite(self._arena.fileno(), block, location.offset)
        if refused := self._channel.call("CommitBlocks", pb.Keys(keys=by_ticket), timeout_seconds).keys:
            self._channel.write([by_ticket[ticket] for ticket in refused], timeout_seconds)

    def _has_room_for(self, blocks: Sequence[Buffer]) -> bool:
        """In a small arena, reservations would push one another out before they were written."""
        return sum(map(len, blocks)) <= self._arena_bytes // _ARENA_SHARES

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        found: pb.Locations = self._channel.call("LocateBlocks", pb.Keys(keys=keys), timeout_seconds)
        moved = []
        for key, location in zip(keys, found.locations, strict=True):
            if location.tier == pb.TIER_ABSENT:
                continue
            with self._buffer(location.size_bytes) as block:
                os.preadv(self._arena.fileno(), [block], location.offset)
                if (payload := unpack(key, block)) is not None:
                    deliver(key, wire.TIERS[location.tier], payload)
                else:
                    moved.append(key)
        if moved:
            self._channel.read(moved, deliver, timeout_seconds)

    @contextmanager
    def _buffer(self, size_bytes: int) -> Iterator[memoryview]:
        """One that was used lately, and so is in the processor's cache: a block is checked there, then unpacked."""
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = bytearray()
        buffer = buffer if len(buffer) >= size_bytes else bytearray(size_bytes)
        yield memoryview(buffer)[:size_bytes]
        self._buffers.append(buffer)
