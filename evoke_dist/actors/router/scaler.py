"""Follows Ray's autoscaler: asks it for nodes as the load rises, and empties nodes so that it may take them away."""

import math
import time
from collections import deque

from ray.autoscaler.sdk import request_resources

from evoke_dist.actors import ray_internals
from evoke_dist.actors.router.fleet import Fleet
from evoke_dist.config import Settings
from evoke_dist.telemetry import journal

_REQUESTS_PER_ENGINE = 8
_RISE_SECONDS = 10.0


class Demand:
    """How many engines the load calls for. It rises once a load has lasted briefly, and falls much later."""

    def __init__(self, least: int, most: int | None, fall_seconds: float, now: float) -> None:
        self._least, self._most, self._fall_seconds = least, most or math.inf, fall_seconds
        self._recent = deque([(now, least)])  # when each number of engines was needed
        self._peaks = deque([(now, least)])  # the same, for loads that lasted

    def update(self, requests: int, now: float) -> int:
        self._recent.append((now, int(min(max(math.ceil(requests / _REQUESTS_PER_ENGINE), self._least), self._most))))
        while len(self._recent) > 1 and self._recent[1][0] <= now - _RISE_SECONDS:
            self._recent.popleft()
        self._peaks.append((now, min(needed for _, needed in self._recent)))
        while self._peaks[0][0] < now - self._fall_seconds:
            self._peaks.popleft()
        return max(needed for _, needed in self._peaks)


class Scaler:
    """The router calls `step` between rounds."""

    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet, self._settings = fleet, settings
        self._demand = Demand(
            settings.min_engines or 1, settings.max_engines, settings.scale_down_seconds, time.monotonic()
        )
        self._requested = 0
        self._may_shrink_at = time.monotonic() + settings.scale_down_seconds  # a new router does not know the past load
        self._drained: dict[str, str] = {}  # the store ids of the nodes that this has drained, by node id

    def step(self, pool_is_whole: bool) -> None:
        fleet = self._fleet
        leaving = ray_internals.draining_nodes()
        for node_id in leaving & fleet.nodes.keys():
            self._drain(node_id, "Ray is about to remove it")
        for node_id in self._drained.keys() - fleet.nodes.keys():
            fleet.set_draining(self._drained.pop(node_id), False)  # its disk may come back in another node
        if self._settings.min_engines and fleet.readiness() is None:
            wanted = self._demand.update(
                sum(each.state.load for each in fleet.ready_engines().values()), time.monotonic()
            )
            self._request(0 if fleet.released else wanted)  # or Ray may keep the emptied node, to meet the request
            self._resize(wanted, leaving, pool_is_whole)

    def close(self) -> None:
        if self._requested:
            request_resources(bundles=[])

    def _request(self, engines: int) -> None:
        if engines != self._requested:
            nodes, settings = [self._fleet.nodes[each.node_id] for each in self._fleet.engines.values()], self._settings
            whole_node = {"CPU": int(max(node.cpus for node in nodes))}
            bundle = {"GPU": settings.tensor_parallel_size} if any(node.gpus for node in nodes) else whole_node
            selectors = [settings.labels] * engines if settings.labels and engines else None
            request_resources(bundles=[bundle] * engines, bundle_label_selectors=selectors)
            if engines:
                journal.log_event("scale", f"the load calls for {engines} engines")
            self._requested = engines

    def _resize(self, wanted: int, leaving: set[str], pool_is_whole: bool) -> None:
        fleet = self._fleet
        draining = fleet.draining_nodes() | self._drained.keys()
        staying = [engine.node_id for engine in fleet.engines.values() if engine.node_id not in draining]
        if len(staying) < wanted:
            for node_id in [*(fleet.released - leaving), *(self._drained.keys() - leaving)][:1]:
                fleet.released.discard(node_id)
                if node_id in self._drained:
                    fleet.set_draining(self._drained.pop(node_id), False)
        for node_id in draining - {each.node_id for each in fleet.engines.values() if each.state.requests}:
            if pool_is_whole and node_id in self._drained and self._drained[node_id] not in fleet.membership.stores:
                fleet.released.add(node_id)  # without actors, the node is idle, and the autoscaler removes it
        spare = [id for id in staying if not fleet.nodes[id].is_head and len(staying) - staying.count(id) >= wanted]
        can_shrink = len(fleet.roster.serving) > self._settings.replicas and time.monotonic() >= self._may_shrink_at
        if spare and can_shrink and pool_is_whole and not draining:
            self._drain(spare[-1], "the load no longer needs it")

    def _drain(self, node_id: str, reason: str) -> None:
        fleet = self._fleet
        store_id = fleet.store_ids.get(node_id)
        if store_id and node_id not in self._drained and {*fleet.roster.serving} - {store_id, *self._drained.values()}:
            self._drained[node_id] = store_id
            fleet.set_draining(store_id, True)
            journal.log_event("drain", f"{fleet.nodes[node_id].host} is being drained: {reason}")
