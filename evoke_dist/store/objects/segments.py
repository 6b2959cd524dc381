"""A shipped log is a chain of segments. Their paths say which entries they have, so a listing describes every log."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import xxhash
from google.protobuf.message import DecodeError

from evoke_client.errors import DamagedError, StoreError
from evoke_dist.store.objects.bucket import Bucket
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

_MAGIC = b"EVKL"
_VERSION = 1
_HEADER = struct.Struct("<4sI16sI")  # magic, version, checksum of the rest, the name's bytes
_LONGEST_START_BYTES = 16 << 10  # the header and the name
_PATH = re.compile(r"logs/([0-9a-f]{64})/(\d+)-(\d+)-(\d+)-(\d+)-(\d+)-([0-9a-f]{16})")
_READS_AT_ONCE = 8


@dataclass(frozen=True, order=True)
class Segment:
    id: bytes  # the log's
    term: int  # of the owner that wrote it
    number: int  # grows within a term
    epoch: int  # of the copy that it was read from
    start: int  # the sequence of its first entry
    end: int
    last_digest: str  # of its last entry

    @property
    def path(self) -> str:
        numbers = f"{self.term}-{self.number}-{self.epoch}-{self.start}-{self.end}"
        return f"logs/{self.id.hex()}/{numbers}-{self.last_digest}"


def digest_of(entry: pb.LogEntry) -> str:
    """An entry carries its epoch and sequence, so two logs that share one also share all before it."""
    return xxhash.xxh3_64_hexdigest(b"%d %d %b" % (entry.epoch, entry.sequence, entry.payload))


def listing(bucket: Bucket, id: bytes = b"") -> dict[bytes, list[Segment]]:
    """Returns the segments of every log, or of one, by log id and oldest first."""
    found = defaultdict[bytes, list[Segment]](list)
    for match in filter(None, map(_PATH.fullmatch, bucket.sizes(f"logs/{id.hex()}"))):
        term, number, epoch, start, end = map(int, match.groups()[1:6])
        segment = Segment(bytes.fromhex(match[1]), term, number, epoch, start, end, match[7])
        found[segment.id].append(segment)
    return {id: sorted(segments) for id, segments in found.items()}


def chain_of(segments: Iterable[Segment]) -> list[Segment]:
    """Returns the newest segment that begins the log, and those that continue it. The others are leftovers."""
    chain: list[Segment] = []
    for segment in segments:
        if segment.start == 0:
            chain = [segment]
        elif chain and (segment.term, segment.start) == (chain[-1].term, chain[-1].end):
            chain.append(segment)
    return chain


def encode(log: pb.LogName, entries: Sequence[pb.LogEntry]) -> bytes:
    name = pb.LogName(tenant=log.tenant, name=log.name).SerializeToString()
    body = name + pb.LogEntries(entries=entries).SerializeToString()
    return _HEADER.pack(_MAGIC, _VERSION, xxhash.xxh3_128_digest(body), len(name)) + body


def read_name(bucket: Bucket, segment: Segment) -> pb.LogName:
    return _name_in(segment, bucket.get_start(segment.path, _LONGEST_START_BYTES))


def read_chain(bucket: Bucket, chain: Sequence[Segment]) -> tuple[pb.LogName, list[pb.LogEntry]]:
    with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
        contents = list(threads.map(bucket.get, [segment.path for segment in chain]))
    entries: list[pb.LogEntry] = []
    for segment, content in zip(chain, contents, strict=True):
        name = _name_in(segment, content)
        _, _, checksum, name_bytes = _HEADER.unpack_from(content)
        if xxhash.xxh3_128_digest(memoryview(content)[_HEADER.size :]) != checksum:
            raise _damaged(segment)
        entries += pb.LogEntries.FromString(content[_HEADER.size + name_bytes :]).entries
    return name, entries


def _name_in(segment: Segment, content: bytes) -> pb.LogName:
    try:
        magic, version, _, name_bytes = _HEADER.unpack_from(content)
        if magic == _MAGIC and version > _VERSION:
            raise StoreError(f"{segment.path} in the object store has a newer format: upgrade evoke-dist")
        name = pb.LogName.FromString(content[_HEADER.size : _HEADER.size + name_bytes])
    except (struct.error, DecodeError):
        raise _damaged(segment) from None
    if log_id(name) != segment.id:
        raise _damaged(segment)
    return name


def _damaged(segment: Segment) -> DamagedError:
    return DamagedError(f"{segment.path} in the object store is damaged")
