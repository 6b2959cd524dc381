"""Encoding shared by the store's gRPC client and server: tier names, batches of keys, and low-copy `Block` messages."""

from collections.abc import Iterator, Sequence

from evoke_client.api.results import Tier
from evoke_dist.blocks.format import Buffer
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.rpc import Serializers

SERVICE = pb.DESCRIPTOR.services_by_name["Store"]
TIERS: dict[int, Tier] = {pb.TIER_WARM: "warm", pb.TIER_COLD: "cold"}

_TIER_TAG, _DATA_TAG = 0x08, 0x12
_KEYS_PER_MESSAGE = 10_000


def key_batches(keys: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    return (keys[start : start + _KEYS_PER_MESSAGE] for start in range(0, len(keys), _KEYS_PER_MESSAGE))


def encode_block(tier: int, data: Buffer) -> bytes:
    """Serializes a `Block` with one copy of its data. Protobuf's own encoder makes three."""
    prefix, size = bytearray((_TIER_TAG, tier, _DATA_TAG)), len(data)
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join((prefix, bytes((size,)), data))


def decode_block(message: bytes) -> tuple[int, memoryview]:
    """Returns the tier of a serialized `Block`, and a view of its data without a copy."""
    if message[:1] == bytes((_TIER_TAG,)) and message[2:3] == bytes((_DATA_TAG,)):
        size = 0
        for index, byte in enumerate(message[3:13]):
            size |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                if size == len(message) - 4 - index:
                    return message[1], memoryview(message)[4 + index :]
                break
    block = pb.Block.FromString(message)  # another encoder may order or omit fields differently
    return block.tier, memoryview(block.data)


# A sender calls encode_block itself, while the block's buffer is still valid, so gRPC gets plain bytes.
SERIALIZERS: dict[str, Serializers] = {"Block": (bytes, decode_block)}
