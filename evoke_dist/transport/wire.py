"""What both ends of the store's gRPC service share: its tiers' names, and blocks without spare copies."""

from evoke_dist.api.results import Tier
from evoke_dist.blocks.format import Buffer
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.rpc import Serializers

SERVICE = pb.DESCRIPTOR.services_by_name["Store"]
TIERS: dict[int, Tier] = {pb.TIER_WARM: "warm", pb.TIER_COLD: "cold"}

_TIER_TAG, _DATA_TAG = 0x08, 0x12


def encode_block(tier: int, data: Buffer) -> bytes:
    """A serialized `Block`, made with one copy where protobuf's own code makes three."""
    prefix, size = bytearray((_TIER_TAG, tier, _DATA_TAG)), len(data)
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join((prefix, bytes((size,)), data))


def decode_block(message: bytes) -> tuple[int, memoryview]:
    """A serialized `Block`'s tier, and its data without a copy."""
    if message[:1] == bytes((_TIER_TAG,)) and message[2:3] == bytes((_DATA_TAG,)):
        size = 0
        for index, byte in enumerate(message[3:13]):
            size |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                if size == len(message) - 4 - index:
                    return message[1], memoryview(message)[4 + index :]
                break
    block = pb.Block.FromString(message)  # another writer's field order
    return block.tier, memoryview(block.data)


# Senders call encode_block themselves, while they hold the data.
SERIALIZERS: dict[str, Serializers] = {"Block": (bytes, decode_block)}
