"""`evoke admin backup` and `restore`: every session and job, as a stream of archives. See docs/formats.md."""

import io
import struct
from collections.abc import Callable, Iterable, Iterator

from evoke_client.api.requests import SessionOptions
from evoke_client.errors import InputError, UnavailableError
from evoke_dist.api.internal import Settle
from evoke_dist.engine.session.change import Change
from evoke_dist.jobs import records
from evoke_dist.serving.inspection import archive
from evoke_dist.serving.inspection.cluster import Cluster
from evoke_dist.store import survey
from evoke_dist.store.members import Members
from evoke_dist.store.placement import log_id
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

_MAGIC = b"EVOKE backup "
_VERSION = b"1\n"
_LENGTH = struct.Struct("<Q")

_Entries = list[store_pb2.LogEntry]


def write(cluster: Cluster, is_wanted: Callable[[str], bool]) -> Iterator[bytes]:
    """Each log is as it was at one moment after the backup began. `is_wanted` takes a tenant.

    A job's record is read after its documents and before its session, so that it can go on from there. It is written
    last, so that a restored job never starts before they are back.
    """
    members = cluster.pool().members
    cluster.require_recovered(lambda log: is_wanted(_tenant_of(log)))
    listed, unreachable = survey.log_copies(members)
    if unreachable >= members.roster.fewest_copies:
        raise UnavailableError(f"{unreachable} stores do not answer, and they may have sessions that the others lack")
    logs = [header.log for header in map(survey.newest, listed.values()) if header.length]
    logs = [log for log in logs if is_wanted(_tenant_of(log))]
    yield _MAGIC + _VERSION
    for log in logs:
        if not _is_session(log) and not records.is_record(log):
            yield from _framed(log, _read(members, log))
    jobs = [(log, _read(members, log)) for log in logs if records.is_record(log)]
    for log in filter(_is_session, logs):
        entries = _read(members, log)
        if any(Change.decode(entry.payload).removes_text for entry in entries):
            cluster.call(Settle(SessionOptions(log.name, tenant=log.tenant)))
            entries = _read(members, log)
        yield from _framed(log, entries)
    for log, entries in jobs:
        yield from _framed(log, entries)
    yield _LENGTH.pack(0)


def restore(cluster: Cluster, pieces: Iterable[bytes], is_wanted: Callable[[str], bool]) -> pb.Restored:
    """It replaces nothing, so after a failure it can be run again."""
    pool = cluster.pool()
    restored = pb.Restored()
    for log, entries in read(pieces):
        if not is_wanted(_tenant_of(log)):
            continue
        is_new = not survey.has_log(pool.members, log) and pool.open_log(log.tenant, log.name).fill(entries)
        restored.sessions += is_new and _is_session(log)
        restored.jobs += is_new and records.is_record(log)
        restored.skipped += not is_new and (_is_session(log) or records.is_record(log))
    cluster.find_jobs()
    return restored


def read(pieces: Iterable[bytes]) -> Iterator[tuple[store_pb2.LogName, _Entries]]:
    stream = _Stream(pieces)
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise InputError("the file is not a backup that `evoke admin backup` wrote")
    if stream.read_exactly(len(_VERSION)) != _VERSION:
        raise InputError("the backup has a newer format: upgrade evoke-dist")
    while size_bytes := _LENGTH.unpack(stream.read_exactly(_LENGTH.size))[0]:
        try:
            yield archive.parse(stream.read_exactly(size_bytes))
        except InputError:
            raise InputError(
                "the backup is damaged or truncated: only the logs before that place are restored"
            ) from None


class _Stream:
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = map(io.BytesIO, pieces)
        self._piece: io.BytesIO | None = io.BytesIO()

    def read(self, most_bytes: int) -> bytes:
        content = bytearray()
        while self._piece and len(content) < most_bytes:
            more = self._piece.read(min(most_bytes - len(content), archive.LARGEST_BYTES))
            content += more
            if not more:
                self._piece = next(self._pieces, None)
        return bytes(content)

    def read_exactly(self, size_bytes: int) -> bytes:
        content = self.read(size_bytes)
        if len(content) < size_bytes:
            raise InputError("the backup is truncated: only the logs before its end are restored")
        return content


def _read(members: Members, log: store_pb2.LogName) -> _Entries:
    """A log that has been deleted since the listing has no entries."""
    id = log_id(log)
    copies = survey.copies_of(members, log)
    if members.roster.hides_log(id, copies):
        raise UnavailableError(f"the stores of {log.name!r} do not answer, or its log is damaged")
    return survey.read_from(members, id, copies) if survey.newest(copies).length else []


def _framed(log: store_pb2.LogName, entries: _Entries) -> Iterator[bytes]:
    if entries:
        content = b"".join(archive.write(log, entries))
        yield _LENGTH.pack(len(content)) + content


def _tenant_of(log: store_pb2.LogName) -> str:
    return log.tenant.partition("/")[0]


def _is_session(log: store_pb2.LogName) -> bool:
    return "/" not in log.tenant
