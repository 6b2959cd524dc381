"""What both ends of the store's gRPC service share: its methods, their serializers, and its errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor

from evoke_dist.blocks.format import Buffer
from evoke_dist.errors import EvokeError, FencedError, StoreError, StoreFullError
from evoke_dist.results import Tier
from evoke_dist.transport import store_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Store"]
TIERS: dict[int, Tier] = {pb.TIER_WARM: "warm", pb.TIER_COLD: "cold"}
STATUSES: dict[type[EvokeError], grpc.StatusCode] = {
    FencedError: grpc.StatusCode.ABORTED,
    StoreFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    StoreError: grpc.StatusCode.FAILED_PRECONDITION,
}
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
]

_TIER_TAG, _DATA_TAG = 0x08, 0x12


@dataclass(frozen=True)
class Method:
    name: str
    kind: str  # as gRPC spells it: unary_unary, stream_unary...
    request: tuple[Callable[[Any], bytes], Callable[[bytes], Any]]
    response: tuple[Callable[[Any], bytes], Callable[[bytes], Any]]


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


def _serializers(descriptor: Descriptor) -> tuple[Callable[[Any], bytes], Callable[[bytes], Any]]:
    if descriptor.name == "Block":
        return bytes, decode_block  # senders call encode_block themselves, while they hold the data
    message = message_factory.GetMessageClass(descriptor)
    return message.SerializeToString, message.FromString


METHODS = [
    Method(
        method.name,
        "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming)),
        _serializers(method.input_type),
        _serializers(method.output_type),
    )
    for method in SERVICE.methods
]
