"""The methods of the Inspection gRPC service. Each one first checks what its caller is allowed to see."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from evoke_client.api.requests import Identity, SessionOptions, check_name
from evoke_dist.api.internal import Detokenize
from evoke_dist.serving.access import Caller
from evoke_dist.serving.inspection import integrity, view
from evoke_dist.serving.inspection.catalog import Catalog
from evoke_dist.serving.inspection.cluster import Cluster, describe
from evoke_dist.serving.inspection.events import Events
from evoke_dist.transport import inspection_pb2 as pb


@dataclass(frozen=True)
class Methods:
    """The context of one gRPC call. A new instance is created for each call."""

    cluster: Cluster
    catalog: Catalog
    events: Events
    caller: Caller
    awaited: Callable[[], bool]  # whether the client is still connected

    def _identity(self, session: pb.SessionName) -> Identity:
        tenant = self.caller.acting_for(session.tenant)
        check_name(session.name, "the session's name")
        return tenant, session.name

    def _shown(self, tenant: str) -> Callable[[str], bool]:
        return self.caller.acting_for(tenant).__eq__ if tenant else self.caller.sees


class Inspection(Methods):
    def GetCluster(self, request: pb.ClusterRequest) -> pb.Cluster:
        self.caller.require_admin()
        return describe(self.cluster, request.brief)

    def ListSessions(self, request: pb.SessionsRequest) -> pb.Sessions:
        return self.catalog.sessions(self._shown(request.tenant), request.page_size, request.page_token)

    def GetSession(self, request: pb.SessionName) -> pb.Session:
        return view.session_map(self.catalog.view(self._identity(request)))

    def ListBlocks(self, request: pb.BlocksRequest) -> pb.Blocks:
        session = self.catalog.view(self._identity(request.session))
        return view.page_of_blocks(session, request.page_size, request.page_token)

    def GetBlock(self, request: pb.BlockRequest) -> pb.Block:
        identity = self._identity(request.session) if request.session.name else None
        return self.catalog.block(request.key, self._shown(request.session.tenant), identity)

    def Explain(self, request: pb.SessionName) -> pb.Explanation:
        tenant, name = identity = self._identity(request)

        def decode(tokens: list[int]) -> str:
            return self.cluster.call(Detokenize(SessionOptions(name, tenant=tenant), tuple(tokens)))

        return view.explanation(self.catalog.view(identity), request.turn, request.request_id, decode)

    def ListEvents(self, request: pb.EventsRequest) -> Iterator[pb.Event]:
        visible, name = self._shown(request.session.tenant), request.session.name
        for entry in self.events.read(
            lambda entry: visible(entry.tenant) and name in ("", entry.session),
            request.last,
            lambda: request.follow and self.awaited(),
        ):
            yield pb.Event(**dataclasses.asdict(entry))

    def Verify(self, _: pb.Empty) -> pb.Verification:
        self.caller.require_admin()
        return integrity.verify(self.cluster)
