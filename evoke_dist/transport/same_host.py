"""Moves blocks straight in and out of the memory and the file of a store on this host. gRPC says where they lie."""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.block_file import BlockFile
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver

_ARENA_SHARES = 16
_helpers = ThreadPoolExecutor(4, "evoke-copy")


class SameHost:
    name = "shared memory"

    def __init__(self, channel: Channel, store: pb.Description) -> None:
        """Raises OSError unless the store runs on this host, as this user."""
        if not store.arena_path or os.readlink(store.arena_path) != store.arena_name:
            raise OSError("the store's arena is not on this host")
        self._channel, self._arena_bytes = channel, store.warm.limit_bytes
        self._warm, self._cold = BlockFile(store.arena_path, on_disk=False), BlockFile(store.cold_path, on_disk=True)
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
        found: pb.Locations = self._channel.call("LocateBlocks", pb.Wanted(keys=keys, reads_file=True), timeout_seconds)
        waiting = deque(each for each in zip(keys, found.locations, strict=True) if each[1].tier != pb.TIER_ABSENT)
        moved: list[BlockKey] = []

        def take() -> None:
            while True:
                try:
                    key, location = waiting.popleft()
                except IndexError:
                    return
                if not self._copy(key, location, deliver):
                    moved.append(key)

        helper = _helpers.submit(take) if len(waiting) > 2 else None  # one core cannot use all the memory's bandwidth
        try:
            take()
        finally:
            waiting.clear()
            if helper and not helper.cancel():
                helper.result()
        if moved:
            self._channel.read(moved, deliver, timeout_seconds)

    def _copy(self, key: BlockKey, location: pb.Location, deliver: Deliver) -> bool:
        with (self._cold if location.in_file else self._warm).read(location.offset, location.size_bytes) as block:
            if (payload := unpack(key, block)) is not None:
                deliver(key, wire.TIERS[location.tier], payload)
            return payload is not None
