"""The router's side of inspection: the cluster as it knows it, its listeners, and its notice in the data folder."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from evoke_dist.actors.instance import Announcement, Instance
from evoke_dist.actors.protocol import Deployment
from evoke_dist.api.requests import SessionOptions
from evoke_dist.config import GRPC_PORT, split_address
from evoke_dist.errors import InputError
from evoke_dist.serving import metrics
from evoke_dist.serving.access import Access
from evoke_dist.serving.inspection.catalog import Catalog
from evoke_dist.serving.inspection.cluster import Node, describe
from evoke_dist.serving.inspection.events import Events
from evoke_dist.serving.inspection.server import Listener
from evoke_dist.store.pool import StorePool

if TYPE_CHECKING:
    from evoke_dist.actors.router import Router

_RAY_VARIABLES = ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")


class Inspection:
    def __init__(self, router: "Router", deployment: Deployment) -> None:
        self._router, self._fleet, self._deployment = router, router.fleet, deployment
        self.access, self.events = deployment.access, Events()
        self.address: str | None = None  # of the deployment's own listener
        self.error: InputError | None = None  # why it has none
        self._pool, self._catalog = StorePool(self._fleet.roster), Catalog(self)
        self._lock, self._listeners = threading.RLock(), dict[tuple[str, int], Listener]()
        self._private = Listener(self, self._catalog, self.events, Access.for_admin(deployment.secret), "127.0.0.1", 0)
        self._announcement: Announcement | None = None

    def tend(self, node_id: str, ready: bool) -> None:
        """Called in each of the router's rounds."""
        deployment = self._deployment
        if deployment.settings.grpc_address and not self.address:
            try:
                self.address, self.error = (
                    self.listen(*split_address(deployment.settings.grpc_address, GRPC_PORT)),
                    None,
                )
            except InputError as error:
                self.error = error
        if not self._announcement and any(
            s.node_id == node_id and s.state.store_id for s in self._fleet.stores.values()
        ):
            folder, address = deployment.settings.data_folder(), ray.get_runtime_context().gcs_address
            variables = {name: os.environ[name] for name in _RAY_VARIABLES if name in os.environ}
            instance = Instance(self._private.address, deployment.secret, address, variables, deployment.namespace)
            with contextlib.suppress(OSError):  # the disk may be full for now
                self._announcement, self.events.path = Announcement(folder, instance), folder / "events.jsonl"
        for listener in (self._private, *self._listeners.copy().values()):
            listener.set_ready(ready)

    def listen(self, host: str, port: int) -> str:
        with self._lock:
            if not (listener := self._listeners.get((host, port))):
                listener = Listener(self, self._catalog, self.events, self.access, host, port)
                listener.set_ready(self._router.readiness() is None)
                self._listeners[split_address(listener.address, port)] = listener
            return listener.address

    def stop_listening(self, address: str) -> None:
        with self._lock:
            if address != self.address and (listener := self._listeners.pop(split_address(address, 0), None)):
                listener.close()

    def metrics(self) -> bytes:
        return metrics.exposition(describe(self, brief=True))

    def close(self) -> None:
        for each in filter(None, (self._announcement, self._private, *self._listeners.values())):
            each.close()

    def pool(self) -> StorePool:
        """Not the router's own, since inspection gives up on a store sooner."""
        with self._lock:
            self._pool.update(self._fleet.roster)
        return self._pool

    def nodes(self) -> list[Node]:
        fleet, found = self._fleet, []
        for store in fleet.stores.values():
            engines = {name: each.state for name, each in fleet.engines.items() if each.node_id == store.node_id}
            store_id = store.state.store_id or fleet.store_ids.get(store.node_id, "")
            found.append(
                Node(
                    id=store.node_id,
                    host=store.host,
                    store_id=store_id,
                    engines={name: state.info.name if state.info else "" for name, state in engines.items()},
                    requests=sum(state.requests for state in engines.values()),
                    errors=tuple(
                        str(error) for error in (store.state.error, *(e.error for e in engines.values())) if error
                    ),
                    may_hold_logs=store_id in fleet.membership.stores,
                )
            )
        # After the pool is repaired, a lost node is still listed, unless it was drained or another runs on its host.
        hosts = {node.host for node in found}
        left = {id for id, host in fleet.hosts.items() if host not in hosts} - fleet.roster.draining
        lost = (fleet.roster.absent | left) - {node.store_id for node in found}
        found += [Node("", fleet.hosts.get(id, ""), id) for id in lost]
        return sorted(found, key=lambda node: (node.host, node.store_id))

    def ask_engines(self, timeout_seconds: float, method: str, *arguments: Any) -> dict[str, Any]:
        engines, answers = self._fleet.ready_engines(), {}
        calls = {engine.handle.oversee.remote(method, *arguments): name for name, engine in engines.items()}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=timeout_seconds)[0]:
            with contextlib.suppress(RayError):
                answers[calls[call]] = ray.get(call)
        return answers

    def engine_of(self, tenant: str, name: str) -> str | None:
        return self._router.engine_of(tenant, name)

    def perform(self, method: str, options: SessionOptions, *arguments: Any) -> Any:
        return self._router.service.call(method, options, *arguments)

    def set_draining(self, store_id: str, draining: bool) -> None:
        self._router.set_draining(store_id, draining)

    def repair_again(self) -> None:
        self._router.upkeep.again()
