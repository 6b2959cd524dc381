"""Reads blocks straight out of the warm arena of a store on this host. gRPC only says where they lie."""

import os
import threading
from collections.abc import Sequence

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire
from evoke_dist.transport.channel import Channel
from evoke_dist.transport.interface import Deliver

_staging = threading.local()


class SameHost:
    name = "shared memory"

    def __init__(self, channel: Channel, store: pb.Description) -> None:
        """Raises OSError unless the store runs on this host, as this user."""
        if not store.arena_path or os.readlink(store.arena_path) != store.arena_name:
            raise OSError("the store's arena is not on this host")
        self._channel = channel
        # Read, not mapped: mapped pages would count as this process's memory.
        self._arena = open(store.arena_path, "rb", buffering=0)  # noqa: SIM115

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        found: pb.Locations = self._channel.call("LocateBlocks", pb.Keys(keys=keys), timeout_seconds)
        moved = []
        for key, location in zip(keys, found.locations, strict=True):
            if location.tier == pb.TIER_ABSENT:
                continue
            if len(getattr(_staging, "buffer", b"")) <= location.size_bytes:
                _staging.buffer = memoryview(bytearray(location.size_bytes + 1))
            block = _staging.buffer[: location.size_bytes]
            os.preadv(self._arena.fileno(), [block], location.offset)
            if (payload := unpack(key, block)) is not None:
                deliver(key, wire.TIERS[location.tier], payload)
            else:
                moved.append(key)
        if moved:
            self._channel.read(moved, deliver, timeout_seconds)

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None:
        self._channel.write(blocks, timeout_seconds)
