"""The transport for a store on this host. It gets offsets over gRPC, then copies from the store's arena or file."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.block_file import BlockFile
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver

_ARENA_FRACTION = 16  # one write reserves at most 1/16 of the arena, or reservations would evict each other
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
        if sum(map(len, blocks)) > self._arena_bytes // _ARENA_FRACTION:
            return self._channel.write(blocks, timeout_seconds)
        reserved = self._channel.call("ReserveBlocks", pb.Transfer(sizes_bytes=map(len, blocks)), timeout_seconds)
        by_ticket = {}
        for block, location in zip(blocks, reserved.locations, strict=True):
            by_ticket[location.ticket] = block
            if location.size_bytes:
                os.pwrite(self._arena.fileno(), block, location.offset)
        if refused := self._channel.call("CommitBlocks", pb.Keys(keys=by_ticket), timeout_seconds).keys:
            self._channel.write([by_ticket[ticket] for ticket in refused], timeout_seconds)

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        found: pb.Locations = self._channel.call("LocateBlocks", pb.Wanted(keys=keys, reads_file=True), timeout_seconds)
        waiting = [each for each in zip(keys, found.locations, strict=True) if each[1].tier != pb.TIER_ABSENT]
        remaining = iter(waiting)  # both threads take blocks from this iterator
        retry: list[BlockKey] = []  # blocks that moved or were overwritten before they were copied

        def copy_waiting() -> None:
            for key, location in remaining:
                file = self._cold if location.in_file else self._warm
                with file.read(location.offset, location.size_bytes) as block:
                    if (payload := unpack(key, block)) is None:
                        retry.append(key)
                    else:
                        deliver(key, wire.TIERS[location.tier], payload)

        helper = _helpers.submit(copy_waiting) if len(waiting) > 2 else None  # one core cannot saturate memory
        try:
            copy_waiting()
        finally:
            waiting.clear()  # after an error, this stops the helper
            if helper and not helper.cancel():
                helper.result()
        if retry:
            self._channel.read(retry, deliver, timeout_seconds)
