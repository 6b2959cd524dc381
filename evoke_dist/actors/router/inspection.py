"""The router's side of inspection: its view of the cluster, and the gRPC listeners that serve that view."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import ray
from ray import ObjectRef
from ray.actor import ActorProxy
from ray.exceptions import RayError

from evoke_client.api.calls import Call
from evoke_client.api.requests import Identity, SessionOptions
from evoke_client.api.results import EngineInfo, SessionSnapshot
from evoke_client.errors import InputError
from evoke_dist.actors.engine_actor import EngineActor
from evoke_dist.actors.instance import Announcement, Instance
from evoke_dist.actors.protocol import Deployment
from evoke_dist.actors.router.fleet import Fleet
from evoke_dist.actors.router.routing_table import RoutingTable
from evoke_dist.actors.router.upkeep import Upkeep
from evoke_dist.api.internal import Settle, Submit
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.config import GRPC_PORT, split_address
from evoke_dist.serving import metrics
from evoke_dist.serving.access import Access, KeysFile
from evoke_dist.serving.inspection.catalog import Catalog
from evoke_dist.serving.inspection.cluster import ANSWER_SECONDS, Node, describe
from evoke_dist.serving.inspection.events import Events
from evoke_dist.serving.inspection.server import InspectionServer
from evoke_dist.store.pool import StorePool
from evoke_dist.store.shipping.shipper import Status
from evoke_dist.store.unfinished import UnfinishedErasures
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport.store_pb2 import LogName

T = TypeVar("T")

_RAY_VARIABLES = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
_FORGET_SECONDS = 20.0


class ClusterView:
    """Implements `Cluster` of serving/inspection/cluster.py, and `Engines` of store/unfinished.py."""

    def __init__(
        self,
        fleet: Fleet,
        routes: RoutingTable,
        submit: Submit,
        access: Access,
        set_draining: Callable[[str, bool], None],
        upkeep: Upkeep,
        counters: Counters,
        delete_jobs: Callable[[str], int],
        find_jobs: Callable[[], None],
        keys: KeysFile | None,
    ) -> None:
        self._fleet = fleet
        self._submit = submit
        self.access = access
        self._routes, self.set_draining, self.repair_again = routes, set_draining, upkeep.again
        self._upkeep, self.counters = upkeep, counters
        self._pool, self._lock = StorePool(fleet.roster), threading.Lock()
        self.delete_jobs = delete_jobs
        self._keys = keys
        self.find_jobs = find_jobs
        self._erasures = UnfinishedErasures(self._pool.members, self)

    def metrics(self) -> bytes:
        return metrics.exposition(describe(self, brief=True))

    def errors(self) -> list[str]:
        shipping = self._fleet.shipper.errors if self._fleet.shipper else []
        own = [self._erasures.error, self._keys.error if self._keys else None]
        if self._fleet.readiness() is None:
            own.append(self._fleet.health().problem)
        return self._upkeep.errors + list(filter(None, own)) + shipping

    def shipping(self) -> Status | None:
        return self._fleet.shipper.status() if self._fleet.shipper else None

    def require_recovered(self, is_wanted: Callable[[LogName], bool]) -> None:
        if self._fleet.shipper:
            self._fleet.shipper.require_recovered(is_wanted)

    def finish_erasures(self, at_once: bool = False) -> None:
        self.pool()
        if at_once:
            self._erasures.finish(self._upkeep.whole, bool(self._fleet.ready_engines()))
        else:
            self._erasures.step(self._upkeep.whole)

    def pool(self) -> StorePool:
        """A separate pool from the router's, because inspection gives up on a store sooner."""
        with self._lock:
            self._pool.update(self._fleet.roster)
        return self._pool

    def nodes(self) -> list[Node]:
        fleet, found = self._fleet, []
        for store in fleet.stores.values():
            engines = {name: each for name, each in fleet.engines.items() if each.node_id == store.node_id}
            store_id = store.state.store_id or fleet.store_ids.get(store.node_id, "")
            found.append(
                Node(
                    id=store.node_id,
                    host=store.host,
                    store_id=store_id,
                    engines={name: e.state.info.name if e.state.info else "" for name, e in engines.items()},
                    requests=sum(each.state.requests for each in engines.values()),
                    errors=tuple(str(error) for error in (store.error, *(e.error for e in engines.values())) if error),
                    may_hold_logs=store_id in fleet.membership.stores,
                )
            )
        # After the pool is repaired, a lost node is still listed, unless it was drained or another runs on its host.
        hosts = {node.host for node in found}
        left = {id for id, host in fleet.hosts.items() if host not in hosts} - fleet.roster.draining
        lost = (fleet.roster.absent | left) - {node.store_id for node in found}
        found += [Node("", fleet.hosts.get(id, ""), id) for id in lost]
        return sorted(found, key=lambda node: (node.host, node.store_id))

    def engine_of(self, session: Identity) -> str | None:
        return self._routes.engine_of(session)

    def call(self, call: Call[T]) -> T:
        return self._submit(call).result()

    def engine_infos(self) -> dict[str, EngineInfo]:
        return self._ask_engines(lambda engine: engine.info.remote(), ANSWER_SECONDS)

    def snapshots(self, sessions: list[Identity]) -> dict[str, dict[Identity, SessionSnapshot]]:
        return self._ask_engines(lambda engine: engine.snapshots.remote(sessions), ANSWER_SECONDS)

    def compact(self, session: Identity) -> Future[None]:
        return self._submit(Settle(SessionOptions(session[1], tenant=session[0]))).future

    def forget_stale(self) -> bool:
        answers = self._ask_engines(lambda engine: engine.forget_stale.remote(), _FORGET_SECONDS)
        return all(answers.get(name) for name in self._fleet.started_engines())

    def keys_in_use(self) -> list[BlockKey]:
        found = self._ask_engines(lambda engine: engine.keys_in_use.remote(), _FORGET_SECONDS)
        return [key for keys in found.values() for key in keys]

    def key_prefixes(self, tenants: list[str]) -> dict[bytes, str]:
        found = self._ask_engines(lambda engine: engine.key_prefixes.remote(tenants), ANSWER_SECONDS)
        return {prefix: tenant for prefixes in found.values() for prefix, tenant in prefixes.items()}

    def _ask_engines(
        self, method: Callable[[ActorProxy[EngineActor]], "ObjectRef[T]"], timeout_seconds: float
    ) -> dict[str, T]:
        calls, answers = {method(engine.handle): name for name, engine in self._fleet.ready_engines().items()}, {}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=timeout_seconds)[0]:
            with contextlib.suppress(RayError):
                answers[calls[call]] = ray.get(call)
        return answers


class Listeners:
    """Serves inspection at each address that was asked for, and at a private one that the data folder names."""

    def __init__(self, view: ClusterView, fleet: Fleet, deployment: Deployment) -> None:
        self._view, self._fleet, self._deployment = view, fleet, deployment
        self.events, self._catalog = Events(), Catalog(view)
        self.address: str | None = None  # of the listener that the settings ask for
        self.error: InputError | None = None  # why that listener could not start
        self._lock, self._listeners = threading.RLock(), dict[tuple[str, int], InspectionServer]()
        self._private = InspectionServer(
            view, self._catalog, self.events, Access.for_admin(deployment.secret), "127.0.0.1", 0
        )
        self._announcement: Announcement | None = None

    def tend(self, node_id: str) -> None:
        """The router calls this in each round."""
        deployment, wanted = self._deployment, self._deployment.settings.grpc_address
        if wanted and not self.address:
            try:
                self.address, self.error = self.listen(*split_address(wanted, GRPC_PORT)), None
            except InputError as error:
                self.error = error
        has_store = any(store.node_id == node_id and store.state.store_id for store in self._fleet.stores.values())
        if has_store and not self._announcement:
            folder, address = deployment.settings.data_folder(), ray.get_runtime_context().gcs_address
            variables = {name: os.environ[name] for name in _RAY_VARIABLES if name in os.environ}
            instance = Instance(self._private.address, deployment.secret, address, variables, deployment.namespace)
            with contextlib.suppress(OSError):  # the disk may be full for now
                self._announcement, self.events.path = Announcement(folder, instance), folder / "events.jsonl"
        for listener in (self._private, *self._listeners.copy().values()):
            listener.set_ready(self._fleet.health().opens_named_sessions)

    def listen(self, host: str, port: int) -> str:
        with self._lock:
            if not (listener := self._listeners.get((host, port))):
                listener = InspectionServer(self._view, self._catalog, self.events, self._view.access, host, port)
                listener.set_ready(self._fleet.health().opens_named_sessions)
                self._listeners[split_address(listener.address, port)] = listener
            return listener.address

    def stop_listening(self, address: str) -> None:
        with self._lock:
            if address != self.address and (listener := self._listeners.pop(split_address(address, 0), None)):
                listener.close()

    def close(self) -> None:
        for each in filter(None, (self._announcement, self._private, *self._listeners.values())):
            each.close()
