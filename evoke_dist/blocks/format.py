"""The format of a stored or transferred block: a 64-byte header, then the payload. See docs/formats.md."""

import struct

import xxhash

from evoke_dist.blocks.keys import KEY_BYTES, BlockKey

VERSION = 1
_MAGIC = b"EVKB"
_CHECKSUM_BYTES = 16
_FIELDS = struct.Struct(f"<4sIQ{KEY_BYTES}s")  # magic, version, payload bytes, key
HEADER_BYTES = _CHECKSUM_BYTES + _FIELDS.size

Buffer = bytes | bytearray | memoryview


def pack(key: BlockKey, payload: Buffer) -> bytearray:
    block = bytearray(HEADER_BYTES)
    block += payload
    write_header(key, memoryview(block))
    return block


def write_header(key: BlockKey, block: memoryview) -> None:
    """Completes a block whose payload is already in place."""
    _FIELDS.pack_into(block, _CHECKSUM_BYTES, _MAGIC, VERSION, len(block) - HEADER_BYTES, key)
    block[:_CHECKSUM_BYTES] = xxhash.xxh3_128_digest(block[_CHECKSUM_BYTES:])


def key_of(block: Buffer) -> BlockKey | None:
    """Returns the key in a block's header, or None if the header is invalid or has another version."""
    if len(block) < HEADER_BYTES:
        return None
    magic, version, payload_bytes, key = _FIELDS.unpack_from(block, _CHECKSUM_BYTES)
    return BlockKey(key) if (magic, version, payload_bytes) == (_MAGIC, VERSION, len(block) - HEADER_BYTES) else None


def unpack(key: BlockKey, block: Buffer) -> memoryview | None:
    """Returns a view of the payload, or None if the block has another key or fails its checksum."""
    view = memoryview(block)
    if key_of(view) != key or xxhash.xxh3_128_digest(view[_CHECKSUM_BYTES:]) != view[:_CHECKSUM_BYTES]:
        return None
    return view[HEADER_BYTES:]
