"""The Admin service's methods. Each first checks what its caller is allowed to change."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from evoke_client.api import calls, limits
from evoke_client.api.requests import Identity, SessionOptions, check_tenant, check_text
from evoke_client.errors import InputError, NotFoundError
from evoke_client.units import format_count
from evoke_dist.api import internal
from evoke_dist.context.messages import Message
from evoke_dist.engine.session.change import Change
from evoke_dist.serving.inspection import archive, backup, integrity, owners, view
from evoke_dist.serving.inspection.drain import drain
from evoke_dist.serving.inspection.methods import Methods
from evoke_dist.store import survey
from evoke_dist.store.link import BULK_SECONDS, Link
from evoke_dist.telemetry import journal
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

_PIECE_BYTES = 1 << 20
_KEYS_PER_CALL = 256


class Admin(Methods):
    def Pin(self, target: pb.Target, pinned: bool = True) -> pb.Done:
        tenant, name = self._identity(target.session)
        source = self.catalog.view((tenant, name)).transcript.source(target.source)
        self.cluster.call(internal.Pin(SessionOptions(name, tenant=tenant), target.source, pinned))
        self._log_event(tenant, name, "pinned" if pinned else "unpinned", "a source, on request")
        return pb.Done(blocks=len(source.blocks) if source else 0)

    def Unpin(self, target: pb.Target) -> pb.Done:
        return self.Pin(target, pinned=False)

    def Evict(self, target: pb.Target) -> pb.Done:
        tenant, name = self._identity(target.session)
        viewed = self.catalog.view((tenant, name))
        moved = self.cluster.call(internal.Evict(SessionOptions(name, tenant=tenant), target.source or None))
        if target.to_cold:
            chosen = [each for each in _targeted(viewed, target) if not each.pinned]
            moved = _blocks_in(viewed, chosen, "hot", "warm")
            _send_keys(viewed, chosen, not target.source, "CoolBlocks", store_pb2.Keys)
        self._log_event(tenant, name, "evicted", f"{format_count(moved, 'block')}, on request")
        return pb.Done(blocks=moved)

    def Prefetch(self, target: pb.Target) -> pb.Done:
        tenant, name = self._identity(target.session)
        viewed = self.catalog.view((tenant, name))
        chosen = _targeted(viewed, target)
        moved = _blocks_in(viewed, chosen, "cold")
        _send_keys(viewed, chosen, not target.source, "LocateBlocks", store_pb2.Wanted)
        if target.source:
            check_text(target.source, "the hint")
            self.cluster.call(calls.Prefetch(SessionOptions(name, tenant=tenant), target.source))
        return pb.Done(blocks=moved)

    def DeleteSession(self, request: pb.SessionName) -> pb.Done:
        tenant, name = identity = self._identity(request)
        stores = self.catalog.stores()
        copies = survey.copies_of(stores.members, store_pb2.LogName(tenant=tenant, name=name), stores.links)
        if len(copies) == len(stores.links):  # or else it may have a damaged header
            self.catalog.copies(identity, stores)
        erased = self.cluster.call(internal.Erase(SessionOptions(name, tenant=tenant)))
        self.catalog.forget()
        return pb.Done(blocks=len(erased))

    def EraseUser(self, request: pb.UserName) -> pb.Erased:
        tenant = self.caller.acting_for(request.tenant)
        if not request.name:
            raise InputError("the user's name is empty")
        erased = owners.erase_user(self.cluster, self.catalog, tenant, request.name)
        self._log_event(tenant, "", "erased", f"a user's {format_count(erased.sessions, 'session')}")
        return erased

    def EraseTenant(self, request: pb.TenantName) -> pb.Erased:
        self.caller.require_admin()
        check_tenant(request.name)
        erased = owners.erase_tenant(self.cluster, self.catalog, request.name)
        self._log_event(request.name, "", "erased", f"all {format_count(erased.sessions, 'session')} of the tenant")
        return erased

    def ExportSession(self, request: pb.SessionName) -> Iterator[pb.Piece]:
        tenant, name = identity = self._identity(request)
        entries = self._entries(identity)
        if any(Change.decode(entry.payload).removes_text for entry in entries):
            self.cluster.call(internal.Settle(SessionOptions(name, tenant=tenant)))
            entries = self._entries(identity)
        log = store_pb2.LogName(tenant=tenant, name=name)
        for frame in archive.write(log, entries):
            for at in range(0, len(frame), _PIECE_BYTES):
                yield pb.Piece(data=frame[at : at + _PIECE_BYTES])

    def ImportSession(self, pieces: Iterator[pb.Piece]) -> pb.SessionName:
        self.caller.require_admin()
        first = next(pieces, pb.Piece())
        data = bytearray(first.data)
        for piece in pieces:
            data += piece.data
            limits.check_bytes("the archive", len(data), archive.LARGEST_BYTES)
        log, entries = archive.read(bytes(data))
        session = pb.SessionName(tenant=first.session.tenant or log.tenant, name=first.session.name or log.name)
        tenant, name = identity = self._identity(session)
        taken = InputError(f"there is a session {name!r} already: delete it, or give another name")
        with contextlib.suppress(NotFoundError):
            self.catalog.copies(identity, self.catalog.stores())
            raise taken
        if tenant != log.tenant:  # the blocks are the other tenant's, and must not be erased with this copy
            for entry in entries:
                entry.references.clear()
                entry.stray_keys = b""
        if not self.cluster.pool().open_log(tenant, name).fill(entries):
            raise taken
        self._log_event(tenant, name, "imported", f"{len(entries)} entries were imported")
        return session

    def Backup(self, tenant: pb.TenantName) -> Iterator[pb.Piece]:
        for frame in backup.write(self.cluster, self._shown(tenant.name)):
            for at in range(0, len(frame), _PIECE_BYTES):
                yield pb.Piece(data=frame[at : at + _PIECE_BYTES])

    def Restore(self, pieces: Iterator[pb.Piece]) -> pb.Restored:
        self.caller.require_admin()
        first = next(pieces, pb.Piece())
        content = (piece.data for piece in itertools.chain([first], pieces))
        restored = backup.restore(self.cluster, content, self._shown(first.session.tenant))
        self._log_event(first.session.tenant, "", "restored", format_count(restored.sessions, "session"))
        return restored

    def Drain(self, request: pb.DrainRequest) -> Iterator[pb.DrainProgress]:
        self.caller.require_admin()
        return drain(self.cluster, request, self.awaited)

    def Repair(self, _: pb.Empty) -> pb.Verification:
        self.caller.require_admin()
        return integrity.repair(self.cluster)

    def _entries(self, identity: Identity) -> list[store_pb2.LogEntry]:
        stores = self.catalog.stores()
        return list(survey.read_log(stores.members, *identity, self.catalog.copies(identity, stores)))

    def _log_event(self, tenant: str, name: str, kind: str, message: str) -> None:
        with journal.request_context("", tenant, name):
            journal.log_event(kind, message)


def _targeted(viewed: view.View, target: pb.Target) -> list[Message]:
    """The source under any name that its file was typed as, or else the whole session."""
    transcript = viewed.transcript
    return list(filter(None, [transcript.source(target.source)])) if target.source else transcript.in_order()


def _blocks_in(viewed: view.View, messages: list[Message], *tiers: str) -> int:
    return sum(tier in tiers for tier, _ in viewed.located([block for each in messages for block in each.blocks]))


def _send_keys(viewed: view.View, messages: list[Message], with_caches: bool, method: str, kind: type) -> None:
    """Sends the messages' keys to every store. A store ignores the keys that it does not have."""
    keys, folded = [span.key for each in messages for span in each.spans if span.key], viewed.transcript.folded
    if with_caches and folded:
        keys += folded.keys
    for at in range(0, len(keys), _KEYS_PER_CALL):
        request = kind(keys=keys[at : at + _KEYS_PER_CALL])
        send = functools.partial(Link.call, method=method, request=request, timeout_seconds=BULK_SECONDS)
        viewed.stores.members.ask(viewed.stores.links, send).all()
