"""The two services' methods. Each first settles what its caller may see."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from evoke_dist import journal, limits
from evoke_dist.access import Caller
from evoke_dist.blocks.keys import KEY_BYTES, SPACE_BYTES
from evoke_dist.errors import DamagedError, InputError, NotFoundError, UnavailableError
from evoke_dist.machine import format_count
from evoke_dist.requests import SessionOptions, check_name, check_text
from evoke_dist.serving.inspection import archive, integrity, view
from evoke_dist.serving.inspection.catalog import Catalog, Identity
from evoke_dist.serving.inspection.cluster import Cluster, describe
from evoke_dist.serving.inspection.drain import drain
from evoke_dist.serving.inspection.events import Events
from evoke_dist.store import survey, upkeep
from evoke_dist.store.link import BULK_SECONDS, Link
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

_PIECE_BYTES = 1 << 20
_KEYS_PER_CALL = 256
_FORGET_SECONDS = 20.0


@dataclass(frozen=True)
class Methods:
    """Made for each call."""

    cluster: Cluster
    catalog: Catalog
    events: Events
    caller: Caller
    awaited: Callable[[], bool]

    def _identity(self, session: pb.SessionName) -> Identity:
        tenant = self.caller.acting_for(session.tenant)
        check_name(session.name, "the session's name")
        return tenant, session.name


class Inspection(Methods):
    def GetCluster(self, request: pb.ClusterRequest) -> pb.Cluster:
        self.caller.require_admin()
        return describe(self.cluster, request.brief)

    def ListSessions(self, request: pb.SessionsRequest) -> pb.Sessions:
        return self.catalog.sessions(self._shown(request.tenant), request.page_size, request.page_token)

    def GetSession(self, request: pb.SessionName) -> pb.Session:
        return view.mapped(self.catalog.view(self._identity(request)))

    def ListBlocks(self, request: pb.BlocksRequest) -> pb.Blocks:
        return view.page_of_blocks(
            self.catalog.view(self._identity(request.session)), request.page_size, request.page_token
        )

    def GetBlock(self, request: pb.BlockRequest) -> pb.Block:
        identity = self._identity(request.session) if request.session.name else None
        return self.catalog.block(request.key, self._shown(request.session.tenant), identity)

    def Explain(self, request: pb.SessionName) -> pb.Explanation:
        return view.explanation(self.catalog.view(self._identity(request)))

    def ListEvents(self, request: pb.EventsRequest) -> Iterator[pb.Event]:
        shown, name = self._shown(request.session.tenant), request.session.name
        for entry in self.events.read(
            lambda entry: shown(entry.tenant) and name in ("", entry.session),
            request.last,
            lambda: request.follow and self.awaited(),
        ):
            yield pb.Event(**dataclasses.asdict(entry))

    def Verify(self, _: pb.Empty) -> pb.Verification:
        self.caller.require_admin()
        return integrity.verify(self.cluster)

    def _shown(self, tenant: str) -> Callable[[str], bool]:
        return self.caller.acting_for(tenant).__eq__ if tenant else self.caller.sees


class Admin(Methods):
    def Pin(self, target: pb.Target, pinned: bool = True) -> pb.Done:
        tenant, name = self._identity(target.session)
        source = self.catalog.view((tenant, name)).transcript.named.get(target.source)
        self.cluster.perform("pin", SessionOptions(name, tenant=tenant), target.source, pinned)
        self._tell(tenant, name, "pinned" if pinned else "unpinned", target.source)
        return pb.Done(blocks=len(source.blocks) if source else 0)

    def Unpin(self, target: pb.Target) -> pb.Done:
        return self.Pin(target, pinned=False)

    def Evict(self, target: pb.Target) -> pb.Done:
        tenant, name = self._identity(target.session)
        viewed = self.catalog.view((tenant, name))
        moved = self.cluster.perform("evict", SessionOptions(name, tenant=tenant), target.source or None)
        if target.to_cold:
            moved = _move(viewed, target.source, "CoolBlocks", ("hot", "warm"), spares_pinned=True)
        self._tell(tenant, name, "evicted", f"{format_count(moved, 'block')}, on request")
        return pb.Done(blocks=moved)

    def Prefetch(self, target: pb.Target) -> pb.Done:
        tenant, name = self._identity(target.session)
        viewed = self.catalog.view((tenant, name))
        moved = _move(viewed, target.source, "LocateBlocks", ("cold",), spares_pinned=False)
        if target.source:
            check_text(target.source, "the hint")
            self.cluster.perform("prefetch", SessionOptions(name, tenant=tenant), target.source)
        return pb.Done(blocks=moved)

    def DeleteSession(self, request: pb.SessionName) -> pb.Done:
        """It may be repeated, to finish one that a silent store held up."""
        tenant, name = identity = self._identity(request)
        stores, spaces = self.catalog.stores(), set[bytes]()
        copies = survey.copies_of(stores.members, store_pb2.LogName(tenant=tenant, name=name), stores.links)
        if len(copies) == len(stores.links) and not any(header.length or header.deleted for header in copies.values()):
            self.catalog.copies(identity, stores)
        with contextlib.suppress(DamagedError, UnavailableError):
            for entry in survey.read_log(stores.members, tenant, name, copies):
                for keys in entry.references.values():
                    spaces.update(keys[at : at + SPACE_BYTES] for at in range(0, len(keys), KEY_BYTES))
        self.cluster.perform("delete", SessionOptions(name, tenant=tenant))
        self.catalog.forget()
        spaces.update(*self.cluster.ask_engines(_FORGET_SECONDS, "forget", identity).values())

        def in_use() -> list[bytes]:
            return [key for keys in self.cluster.ask_engines(_FORGET_SECONDS, "keys_in_use").values() for key in keys]

        if (erased := upkeep.purge(self.cluster.pool().members, spaces, in_use)) is None:
            raise UnavailableError(
                f"the log of {name!r} is erased, but not its blocks, since a store is silent or has a damaged log: "
                "delete it again once `evoke inspect verify` passes"
            )
        return pb.Done(blocks=erased)

    def ExportSession(self, request: pb.SessionName) -> Iterator[pb.Piece]:
        tenant, name = identity = self._identity(request)
        copies = self.catalog.copies(identity, stores := self.catalog.stores())
        log, entries = store_pb2.LogName(tenant=tenant, name=name), survey.read_log(stores.members, *identity, copies)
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
        if not self.cluster.pool().open_log(tenant, name).fill(entries):
            raise taken
        self._tell(tenant, name, "imported", f"{len(entries)} entries were imported")
        return session

    def Drain(self, request: pb.DrainRequest) -> Iterator[pb.DrainProgress]:
        self.caller.require_admin()
        return drain(self.cluster, request, self.awaited)

    def Repair(self, _: pb.Empty) -> pb.Verification:
        self.caller.require_admin()
        return integrity.repair(self.cluster)

    def _tell(self, tenant: str, name: str, kind: str, message: str) -> None:
        with journal.about("", tenant, name):
            journal.tell(kind, message)


def _move(viewed: view.View, source: str, method: str, counted: tuple[str, ...], spares_pinned: bool) -> int:
    """Sends every store the keys of a source, or of all. Returns how many of the blocks were in the counted tiers."""
    transcript, stores = viewed.transcript, viewed.stores
    messages = [m for m in transcript.in_order() if source in ("", m.name) and not (spares_pinned and m.pinned)]
    keys = [span.key for message in messages for span in message.spans if span.key]
    keys += (
        [key for cache in transcript.folded.caches for key in cache.keys] if transcript.folded and not source else []
    )
    moved = sum(tier in counted for tier, _ in viewed.located([block for each in messages for block in each.blocks]))
    kind = store_pb2.Wanted if method == "LocateBlocks" else store_pb2.Keys
    for request in (kind(keys=keys[at : at + _KEYS_PER_CALL]) for at in range(0, len(keys), _KEYS_PER_CALL)):
        stores.members.ask(
            stores.links, functools.partial(Link.call, method=method, request=request, timeout_seconds=BULK_SECONDS)
        ).all()
    return moved
