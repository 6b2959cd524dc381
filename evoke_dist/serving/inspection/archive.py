"""The file format of `evoke admin export` and `import`: one session's log. See docs/formats.md."""

import hashlib
import struct
from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError

from evoke_client.errors import InputError, StoreError
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.transport import store_pb2 as pb

LARGEST_BYTES = 2 << 30
_MAGIC, _VERSION = b"EVOKE session ", b"1\n"
_LENGTH = struct.Struct("<Q")
_DIGEST_BYTES = 32


def write(log: pb.LogName, entries: Iterable[pb.LogEntry]) -> Iterator[bytes]:
    hashed = hashlib.sha256(_MAGIC + _VERSION)
    yield _MAGIC + _VERSION
    for message in (log, *entries):
        body = message.SerializeToString()
        hashed.update(frame := _LENGTH.pack(len(body)) + body)
        yield frame
    yield hashed.digest()


def read(archive: bytes) -> tuple[pb.LogName, list[pb.LogEntry]]:
    """Parses an archive, and checks that its log can be replayed."""
    log, entries = parse(archive)
    try:
        if not Transcript.replayed(entry.payload for entry in entries).setup:
            raise InputError("the archive holds no session")
    except (IndexError, StoreError) as error:
        raise InputError(f"the archive cannot be used: {error}") from None
    return log, entries


def parse(archive: bytes) -> tuple[pb.LogName, list[pb.LogEntry]]:
    if not archive.startswith(_MAGIC):
        raise InputError("the file is not a session that `evoke admin export` wrote")
    if not archive.startswith(_MAGIC + _VERSION):
        raise InputError("the archive has a newer format: upgrade evoke-dist")
    body, frames = memoryview(archive)[:-_DIGEST_BYTES], []
    if hashlib.sha256(body).digest() != archive[-_DIGEST_BYTES:]:
        raise InputError("the archive is damaged or truncated")
    try:
        at = len(_MAGIC + _VERSION)
        while at < len(body):
            start = at + _LENGTH.size
            frames.append(body[start : (at := start + _LENGTH.unpack_from(body, at)[0])])
        log, entries = pb.LogName.FromString(bytes(frames[0])), [pb.LogEntry.FromString(bytes(f)) for f in frames[1:]]
    except (struct.error, IndexError, DecodeError) as error:
        raise InputError(f"the archive cannot be used: {error}") from None
    return log, entries
