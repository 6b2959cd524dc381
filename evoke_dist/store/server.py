"""The store server. It owns one data folder, and serves its blocks and logs over gRPC. store.proto has the API."""

import hmac
import ipaddress
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from evoke_client.errors import AccessError, StoreError
from evoke_dist.blocks.keys import UNLOGGED, BlockKey
from evoke_dist.store.folder import DataFolder
from evoke_dist.store.logs.local import LocalLogs
from evoke_dist.store.logs.references import ReferenceIndex
from evoke_dist.store.membership import Membership
from evoke_dist.store.placement import log_id
from evoke_dist.store.recovery import check_databases, damaged_log_files, mark_broken, remove_damaged_log_files
from evoke_dist.store.tiers.cache import BlockLocation, TieredCache
from evoke_dist.store.tiers.cold import ColdTier
from evoke_dist.store.tiers.warm import WarmTier
from evoke_dist.store.ucx_service import UcxService
from evoke_dist.transport import node_tls, rpc, wire
from evoke_dist.transport import store_pb2 as pb

_THREADS = 64
_SHUTDOWN_SECONDS = 10
_TIER_CODES: dict[str, Any] = {tier: code for code, tier in wire.TIERS.items()}


@dataclass(frozen=True)
class Limits:
    warm_bytes: int
    cold_bytes: int
    log_bytes: int


class StoreServer:
    def __init__(self, path: Path, limits: Limits, host: str = "127.0.0.1", secret: str = "", port: int = 0) -> None:
        if not secret and not ipaddress.ip_address(host).is_loopback:
            raise StoreError(f"a store will not listen on {host} without the cluster's secret")
        self.secret = secret
        self.scrub_at = 0.0  # when the logs are next checked, in time.monotonic() seconds
        with ExitStack() as resources:
            self.folder = resources.enter_context(closing(DataFolder(path)))
            self.membership = self.folder.load_membership()  # as it is saved
            check_databases(self.folder)
            resources.enter_context(self.folder.in_use())
            self.logs = resources.enter_context(closing(LocalLogs(path / "logs", limits.log_bytes)))
            self.logs.refuse_rosters_before(self.membership.version)
            self._references = ReferenceIndex(self.logs)
            self._logs_set_aside: set[bytes] = set()  # ids of the logs that a damaged file may have a copy of
            if damaged_log_files(path):
                self._logs_set_aside = {header.id for header in self.logs.headers() if header.length}
            cold = ColdTier(path / "blocks", limits.cold_bytes)
            self.tiers = resources.enter_context(closing(TieredCache(WarmTier(limits.warm_bytes), cold)))
            self._ucx = resources.enter_context(closing(UcxService(self.tiers, host)))
            threads = resources.enter_context(ThreadPoolExecutor(_THREADS, "evoke-store"))
            handlers = rpc.handlers(
                wire.SERVICE, lambda name: lambda request, _: getattr(self, name)(request), wire.SERIALIZERS
            )
            server = grpc.server(threads, [handlers], [rpc.AuthInterceptor(self._authenticate)], rpc.OPTIONS)
            self.address = f"{host}:{node_tls.listen(server, host, port)}"
            server.start()
            resources.callback(lambda: server.stop(_SHUTDOWN_SECONDS).wait())
            self._resources = resources.pop_all()

    @property
    def needs_restart(self) -> bool:
        """Whether an LMDB file is corrupt. Closing the store and opening it again replaces that file."""
        return self.tiers.cold.database.broken or self.logs.database.broken

    def adopt(self, membership: Membership) -> None:
        """Saves the membership if it is newer. On a full disk the store still serves, and a later call tries again."""
        if membership.version > self.membership.version:
            self.logs.refuse_rosters_before(membership.version)
            with suppress(OSError, StoreError):
                if membership.gave_up_on(self.folder.store_id, self.membership):
                    self.logs.record_missed_erasures(membership.version)
                self.folder.save_membership(membership)
                self.membership = membership

    def remove_needless_files(self) -> None:
        """Removes the damaged log files that were set aside, once no log here lacks anything that they could have."""
        if damaged_log_files(self.folder.path) and not self.logs.verify()[1]:
            remove_damaged_log_files(self.folder.path)

    def close(self) -> None:
        """Flushes the warm tier to disk, overwrites what was deleted, and unlocks the data folder."""
        for database in (self.tiers.cold.database, self.logs.database):
            if database.broken:
                mark_broken(database.path.parent)
        self._resources.close()

    def Describe(self, _: pb.Empty) -> pb.Description:
        warm, cold = self.tiers.warm, self.tiers.cold
        return pb.Description(
            store_id=self.folder.store_id,
            warm=pb.TierUse(blocks=len(warm), used_bytes=warm.used_bytes, limit_bytes=warm.limit_bytes),
            cold=pb.TierUse(blocks=len(cold), used_bytes=cold.used_bytes, limit_bytes=cold.limit_bytes),
            logs=pb.TierUse(used_bytes=self.logs.used_bytes, limit_bytes=self.logs.limit_bytes),
            damaged_blocks=cold.damaged_blocks,
            arena_path=warm.arena_path,
            arena_name=warm.arena_name,
            cold_path=str(cold.path),
        )

    def PutBlocks(self, blocks: Iterator[tuple[int, memoryview]]) -> pb.Empty:
        for _, block in blocks:
            self.tiers.put(block)
        return pb.Empty()

    def GetBlocks(self, request: pb.Keys) -> Iterator[bytes]:
        for key in _keys(request):
            found = self.tiers.read(key, lambda tier, block: wire.encode_block(_TIER_CODES[tier], block))
            yield found or wire.encode_block(pb.TIER_ABSENT, b"")

    def HasBlocks(self, request: pb.Keys) -> pb.Keys:
        return pb.Keys(keys=[key for key in _keys(request) if self.tiers.has(key)])

    def LocateBlocks(self, request: pb.Wanted) -> pb.Locations:
        return _locations(self.tiers.locate(_keys(request), request.reads_file))

    def ReserveBlocks(self, request: pb.Transfer) -> pb.Locations:
        reserved = map(self.tiers.reserve, request.sizes_bytes)
        return pb.Locations(
            locations=[pb.Location(ticket=ticket, **extent._asdict() if extent else {}) for ticket, extent in reserved]
        )

    def CommitBlocks(self, tickets: pb.Keys) -> pb.Keys:
        return pb.Keys(keys=[ticket for ticket in _keys(tickets) if not self.tiers.commit(ticket)])

    def ConnectUcx(self, peer: pb.UcxPeer) -> pb.UcxPeer:
        if node_tls.is_on():
            raise StoreError("this store uses TLS, so it does not send blocks over UCX, which has no encryption")
        return self._ucx.connect(peer)

    def SendBlocks(self, transfer: pb.Transfer) -> pb.Locations:
        self._ucx.send(transfer, found := self.LocateBlocks(pb.Wanted(keys=transfer.keys)))
        return found

    def ReceiveBlocks(self, transfer: pb.Transfer) -> pb.Empty:
        self._ucx.receive(transfer)
        return pb.Empty()

    def LackedBlocks(self, request: pb.Keys) -> pb.Keys:
        return pb.Keys(keys=[key for key in _keys(request) if not self.tiers.keeps(key)])

    def ListReferences(self, _: pb.Empty) -> Iterator[pb.Keys]:
        for log in [header.log for header in self.logs.headers() if header.length]:
            yield from (pb.Keys(keys=keys) for keys in wire.key_batches(self.logs.references(log)))

    def SweepBlocks(self, parts: Iterator[pb.Sweep]) -> pb.Empty:
        referenced, last = set[bytes](), pb.Sweep()
        for last in parts:  # only the last message has the grace period, so a truncated stream removes nothing
            referenced.update(last.referenced)
        if not last.grace_seconds:
            return pb.Empty()
        unused = self.tiers.cold.unused_for(last.grace_seconds) + self.tiers.unsaved_keys()
        spaces = tuple(last.spaces) or b""
        self.tiers.remove(
            [key for key in unused if key.startswith(spaces) and key not in referenced and not key.startswith(UNLOGGED)]
        )
        return pb.Empty()

    def FindReferences(self, request: pb.Erasure) -> pb.Keys:
        return pb.Keys(keys=self._references.used_by_others(request.log, request.keys))

    def EraseBlocks(self, request: pb.Keys) -> pb.Keys:
        return pb.Keys(keys=self.tiers.erase(_keys(request)))

    def ListBlocks(self, _: pb.Empty) -> Iterator[pb.Keys]:
        stored = self.tiers.saved_keys() + self.tiers.unsaved_keys()
        yield from (pb.Keys(keys=keys) for keys in wire.key_batches(stored))

    def StatBlocks(self, request: pb.Keys) -> pb.Locations:
        return _locations(self.tiers.stat(_keys(request)))

    def CoolBlocks(self, request: pb.Keys) -> pb.Empty:
        self.tiers.cool(_keys(request))
        return pb.Empty()

    def Verify(self, check: pb.Check) -> pb.Findings:
        if not self.logs.check_file():  # reading a corrupt file could crash LMDB, and the store will restart anyway
            return pb.Findings(log_file_is_broken=True)
        if check.dropped_headers:
            self.logs.drop_damaged(check.dropped_headers)
        blocks, damaged_blocks = self.tiers.verify(check.removes_damaged_blocks)
        logs, damaged_logs = self.logs.verify()
        return pb.Findings(blocks=blocks, logs=logs, damaged_blocks=damaged_blocks, damaged_logs=damaged_logs)

    def MeasureTenant(self, log: pb.LogName) -> pb.TierUse:
        return pb.TierUse(used_bytes=self.logs.tenant_bytes(log.tenant))

    def MeasureSpaces(self, _: pb.Empty) -> pb.SpaceSizes:
        return pb.SpaceSizes(used_bytes=self.tiers.cold.bytes_by_space())

    def GetLogHeader(self, log: pb.LogName) -> pb.LogHeader:
        return self.logs.header(log)

    def ListLogs(self, listing: pb.Listing) -> Iterator[pb.LogHeader]:
        self.logs.refuse_rosters_before(listing.roster_version)
        if listing.unerased:
            yield from self.logs.unerased_headers()
        elif listing.expired_by:
            yield from self.logs.expired_headers(listing.expired_by)
        elif listing.changed:
            yield from self.logs.take_changed_headers()
        elif listing.HasField("tenant"):
            yield from self.logs.live_headers(listing.tenant)
        else:
            yield from self.logs.headers()

    def ReadLog(self, log: pb.LogName) -> Iterator[pb.LogEntry]:
        yield from self.logs.entries(log)

    def ReadLogFrom(self, wanted: pb.LogRange) -> Iterator[pb.LogPart]:
        header, entries = self.logs.read_from(pb.LogName(id=wanted.id), wanted.start)
        yield pb.LogPart(header=header)
        yield from (pb.LogPart(entry=entry) for entry in entries)

    def SealLog(self, request: pb.Seal) -> pb.LogHeader:
        self.logs.refuse_rosters_before(request.roster_version)
        return self.logs.seal(request.log, request.epoch)

    def InstallLog(self, parts: Iterator[pb.LogPart]) -> pb.Empty:
        first = next(parts)
        if first.header.unerased_epochs:
            self._erase_damaged_copies(first.header.log)
        self.logs.install(first.header, first.kept_entries, (part.entry for part in parts), first.roster_version)
        return pb.Empty()

    def AppendLog(self, request: pb.Append) -> pb.Empty:
        self.logs.append(request.log, request.entry)
        return pb.Empty()

    def DropLog(self, request: pb.Seal) -> pb.Empty:
        self._erase_damaged_copies(request.log)  # this store will not hear when the log is deleted
        self.logs.drop(request.log, request.epoch)
        return pb.Empty()

    def FreeLogs(self, headers: Iterator[pb.LogHeader]) -> pb.Empty:
        self.logs.free(headers)
        return pb.Empty()

    def ConfirmErased(self, header: pb.LogHeader) -> pb.Empty:
        self.logs.confirm_erased(header.log, header.unerased_epochs)
        return pb.Empty()

    def _erase_damaged_copies(self, log: pb.LogName) -> None:
        """One log cannot be cut out of a corrupt file, so the whole file goes."""
        if log_id(log) in self._logs_set_aside:
            remove_damaged_log_files(self.folder.path)

    def _authenticate(self, _: str, authorization: str) -> None:
        if self.secret and not hmac.compare_digest(authorization.encode(), f"Bearer {self.secret}".encode()):
            raise AccessError(f"the store at {self.address} rejected the request: it needs the cluster's secret")


def _locations(places: list[BlockLocation | None]) -> pb.Locations:
    found = pb.Locations()
    for place in places:
        location = found.locations.add()
        if place:
            location.tier, location.in_file = _TIER_CODES[place.tier], place.in_file
            location.offset, location.size_bytes = place.extent or (0, 0)
    return found


def _keys(request: pb.Keys | pb.Wanted) -> list[BlockKey]:
    return [BlockKey(key) for key in request.keys]
