"""A gRPC connection to one store. It makes the control calls, and is the block transport that works everywhere."""

from collections.abc import Sequence

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport import node_tls, rpc, wire
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.interface import Deliver


class Channel(rpc.Stub):
    name = "grpc"

    def __init__(self, address: str, secret: str = "") -> None:
        self.address, self.secret = address, secret
        self._channel = node_tls.channel(address)
        super().__init__(self._channel, wire.SERVICE, f"the store at {address}", secret, wire.SERIALIZERS)

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        blocks = self.stream("GetBlocks", pb.Keys(keys=keys), timeout_seconds)
        for key, (tier, data) in zip(keys, blocks, strict=True):
            if (payload := unpack(key, data)) is not None:
                deliver(key, wire.TIERS[tier], payload)

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None:
        self.call("PutBlocks", (wire.encode_block(pb.TIER_WARM, block) for block in blocks), timeout_seconds)

    def close(self) -> None:
        self._channel.close()
