"""A pack holds several blocks of one log, after an index. A pack never changes."""

import functools
import itertools
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from evoke_dist.blocks.format import Buffer, unpack
from evoke_dist.blocks.keys import KEY_BYTES, BlockKey
from evoke_dist.store.objects.bucket import Bucket

_START = b"EVKP" + struct.pack("<I", 1)  # the magic and the version
_ROW = struct.Struct(f"<{KEY_BYTES}sQ")  # a block's key and bytes
_PATH = re.compile(r"blocks/([0-9a-f]{64})/(\d+)-(\d+)")
_KEPT_INDEXES = 16_384


@dataclass(frozen=True)
class Pack:
    id: bytes  # the log's
    written_ns: int
    blocks: int
    size_bytes: int

    @property
    def path(self) -> str:
        return f"blocks/{self.id.hex()}/{self.written_ns}-{self.blocks}"


def listing(bucket: Bucket, id: bytes = b"") -> dict[bytes, list[Pack]]:
    """Returns the packs of every log, or of one, by log id."""
    found = defaultdict[bytes, list[Pack]](list)
    for path, size_bytes in bucket.sizes(f"blocks/{id.hex()}").items():
        if match := _PATH.fullmatch(path):
            pack = Pack(bytes.fromhex(match[1]), int(match[2]), int(match[3]), size_bytes)
            found[pack.id].append(pack)
    return dict(found)


def encode(blocks: Mapping[BlockKey, Buffer]) -> bytes:
    rows = [_ROW.pack(key, len(block)) for key, block in blocks.items()]
    return b"".join([_START, *rows, *blocks.values()])


@functools.lru_cache(_KEPT_INDEXES)
def index_of(bucket: Bucket, pack: Pack) -> dict[BlockKey, tuple[int, int]]:
    """Returns each block's offset and bytes. A pack that is damaged, or has another version, has no blocks."""
    index_bytes = len(_START) + pack.blocks * _ROW.size
    index = bucket.get_start(pack.path, index_bytes) if pack.size_bytes > index_bytes else b""
    if not index.startswith(_START):
        return {}
    rows = list(_ROW.iter_unpack(index[len(_START) :]))
    offsets = list(itertools.accumulate((size_bytes for _, size_bytes in rows), initial=index_bytes))
    if offsets.pop() != pack.size_bytes:
        return {}
    return {key: (offset, size_bytes) for (key, size_bytes), offset in zip(rows, offsets, strict=True)}


def read(bucket: Bucket, pack: Pack, keys: Collection[bytes]) -> dict[BlockKey, memoryview]:
    """Returns those of the blocks that the pack has intact, with their headers."""
    places = {key: place for key, place in index_of(bucket, pack).items() if key in keys}
    if not places:
        return {}
    starts, sizes_bytes = zip(*places.values(), strict=True)
    blocks = zip(places, bucket.get_ranges(pack.path, starts, sizes_bytes), strict=True)
    return {key: block for key, block in blocks if unpack(key, block) is not None}
