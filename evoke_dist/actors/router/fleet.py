"""Keeps the stores, engines and HTTP replicas running, and tells the engines which stores there are."""

import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError, InputError, ModelError
from evoke_dist.actors.engine_actor import EngineActor
from evoke_dist.actors.http.actor import HttpActor
from evoke_dist.actors.protocol import ClusterNews, Deployment, EngineState, HttpState, StoreState
from evoke_dist.actors.ranks import placement_group
from evoke_dist.actors.remote import kill
from evoke_dist.actors.router import layout
from evoke_dist.actors.router.layout import RayNode
from evoke_dist.actors.router.member import Actor, Member, State, ask, start_actor
from evoke_dist.actors.store_actor import StoreActor
from evoke_dist.api.internal import Health
from evoke_dist.config import Settings
from evoke_dist.store.members import Roster
from evoke_dist.store.membership import Membership
from evoke_dist.store.shipping.shipper import Shipper
from evoke_dist.telemetry import journal

_CLOSE_SECONDS = 300.0
_LATE_SECONDS = 3.0  # less than a client waits, so that its retry does not go to another engine on the same lost node
_TOLERATED_IMBALANCE = 8  # running requests; moving a session costs a replay of its log
_REPAIRS_BEFORE_GIVING_UP = 4  # unlike a repair, going on from the object store may lose the last turns
# glibc never trims the top of a thread's own heap, where UCX connections that come and go leave megabytes.
_ONE_HEAP = {"env_vars": {"MALLOC_ARENA_MAX": "1"}}


class Fleet:
    """One thread at a time may call `reconcile`. Others read the attributes, which are replaced, never edited."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.stores: dict[str, Member[StoreActor, StoreState]] = {}  # by actor name
        self.engines: dict[str, Member[EngineActor, EngineState]] = {}
        self.http_replicas: dict[str, Member[HttpActor, HttpState]] = {}
        self.nodes: dict[str, RayNode] = {}  # the usable ones, by id
        self.released: set[str] = set()  # ids of nodes that are to have no actors
        self.membership = Membership()
        self.roster = Roster({})
        self.hosts: dict[str, str] = {}  # of every store that has run, by its id
        self.store_ids: dict[str, str] = {}  # by node id: the last store that ran there, even while it restarts
        self._repaired: Roster | None = None
        self._forgotten = frozenset[str]()
        self._hidden_since: float | None = None  # since when absent stores may have every copy of a log
        self._inherited = set() if deployment.only_node else set(ray.util.list_named_actors())  # from an earlier router
        self._ready_names: set[str] = set()
        self._drains: dict[str, bool] = {}
        self._groups: dict[str, PlacementGroup] = {}  # by engine name
        self._obstacle: EvokeError | None = None  # why no engine can be placed
        self.shipper = _start_shipper(deployment.settings)

    def readiness(self) -> Progress | EvokeError | None:
        """Returns None once requests can be served. Until then, what the service waits for, or why it cannot start."""
        for members in (self.stores, self.engines):
            if (errors := [member.error for member in members.values()]) and all(errors):
                return errors[0]
        if self._obstacle and not self.engines:
            return self._obstacle
        shipping = self.shipper.readiness() if self.shipper else None
        if isinstance(shipping, EvokeError):
            return shipping
        if self.ready_engines() and self.roster.addresses:
            return Progress("Waiting for the object store") if self.roster.refusal else None
        return next(filter(None, (engine.state.progress for engine in self.engines.values())), Progress("Starting"))

    def health(self) -> Health:
        """Unlike `readiness`, which is for operators, it says which turns the service can take."""
        roster = self.roster
        if (obstacle := self.readiness()) is not None:
            return Health(False, False, str(getattr(obstacle, "step", obstacle)))
        absence = f"{len(roster.absent)} of its {len(roster.absent) + len(roster.addresses)} stores are absent"
        if not roster.hides_logs(roster.addresses):
            return Health(True, True) if roster.can_open_logs else Health(False, False, absence)
        if roster.can_open_logs:
            return Health(True, True, f"{absence}, so some sessions cannot be opened. {roster.advice}")
        if roster.new_name_suffix:
            return Health(True, False, f"{absence}, so only chats without a session's name work. {roster.advice}")
        return Health(False, False, f"{absence}, so no session can be opened. {roster.advice}")

    def started_engines(self) -> list[str]:
        """Those that may hold sessions, even if they are silent now."""
        return [name for name, engine in self.engines.items() if engine.is_started]

    def ready_engines(self) -> dict[str, Member[EngineActor, EngineState]]:
        return {name: engine for name, engine in self.engines.items() if engine.answering and engine.state.info}

    def serving_engines(self) -> dict[str, Member[EngineActor, EngineState]]:
        """The engines that may get work: the ready ones, except on nodes that are being drained."""
        draining = self.draining_nodes()
        ready = self.ready_engines()
        return {name: engine for name, engine in ready.items() if engine.node_id not in draining} or ready

    def draining_nodes(self) -> set[str]:
        return {store.node_id for store in self.stores.values() if store.state.store_id in self.roster.draining}

    def loads(self) -> dict[str, int]:
        """Of the engines that the router sends sessions to. It passes over those that are late, unless all are."""
        serving = self.serving_engines()
        prompt = {name: engine for name, engine in serving.items() if engine.silent_seconds < _LATE_SECONDS}
        return {name: engine.state.load for name, engine in (prompt or serving).items()}

    def reconcile(self) -> list[journal.Entry]:
        """Starts missing actors and exchanges state with all of them. Returns their events since the last round."""
        deployment = self._deployment
        nodes = layout.usable_nodes(ray.nodes(), deployment.settings)
        self.released &= {node.id for node in nodes}
        nodes = [node for node in nodes if deployment.only_node in (None, node.id) and node.id not in self.released]
        self._place(nodes)
        on_host, secret = Counter(node.host for node in nodes), deployment.secret
        entries = ask(
            self.stores.values(), lambda store: store.handle.sync.remote(self.membership, on_host[store.host], secret)
        )
        self._learn_stores()
        news = self._news()
        entries += ask(self.engines.values(), lambda engine: engine.handle.sync.remote(news[id(engine)]))
        entries += ask(self.http_replicas.values(), lambda replica: replica.handle.sync.remote(deployment.settings))
        self._ready_names = _log_changes(
            "engine", self._ready_names, [e.state.info.name for e in self.ready_engines().values() if e.state.info]
        )
        return entries

    def set_draining(self, store_id: str, draining: bool) -> None:
        """Takes effect in the next round. It must not be called during a round."""
        self._drains[store_id] = draining

    def record_repair(self, roster: Roster) -> None:
        """Records that every log is on its homes in this roster, so that no other store is waited for."""
        self._repaired = roster

    def forget_absent(self) -> None:
        self._forgotten = self.roster.absent

    def close(self) -> None:
        """Engines hand their last blocks to the stores, and the stores write theirs to disk."""
        _stop(list(self.http_replicas.values()))
        _stop(list(self.engines.values()))
        try:
            if self.shipper:
                self.shipper.close()
        finally:
            _stop(list(self.stores.values()))
        self._remove_groups()

    def _news(self) -> dict[int, ClusterNews]:
        """By the `id` of each engine's Member."""
        serving, loads = self.serving_engines(), self.loads()
        idle, least = (
            [name for name, engine in serving.items() if not engine.state.requests],
            min(loads.values(), default=0),
        )
        local, news = {store.node_id: store.state.store_id for store in self.stores.values()}, {}
        started = self.started_engines()
        for name, engine in self.engines.items():
            is_draining, more = (
                engine.is_started and engine.answering and name not in serving,
                loads.get(name, 0) - least,
            )
            peers, excess = [peer for peer in idle if peer != name], more // 2 * (more > _TOLERATED_IMBALANCE)
            others = [peer for peer in started if peer != name]
            news[id(engine)] = ClusterNews(self.roster, local.get(engine.node_id), others, peers, is_draining, excess)
        return news

    def _place(self, nodes: list[RayNode]) -> None:
        deployment, settings = self._deployment, self._deployment.settings
        running, draining = {*self._inherited, *self.engines, *self.http_replicas}, self.draining_nodes()
        stores, engines, groups, ranks = {}, {}, {}, settings.tensor_parallel_size
        # Engines take longest to start, so they get the workers that Ray has ready.
        for name, node in layout.engines(nodes, settings, running, draining).items():
            placed = dict[str, Any]()
            if ranks > 1:
                place = f"{deployment.namespace}-{name}", node.id, ranks, bool(node.gpus)
                known = self._groups.pop(name) if name in self._groups else None
                groups[name] = known or placement_group(*place, is_detached=not deployment.only_node)
                placed["scheduling_strategy"] = PlacementGroupSchedulingStrategy(groups[name], 0)
            engines[name] = self._member(
                self.engines, EngineActor, name, node, EngineState(), num_gpus=min(node.gpus, 1), **placed
            )
        environment = None if deployment.only_node else _ONE_HEAP  # a lone store has no UCX, and starts sooner
        for node in nodes:
            name = f"store-{node.id}"
            stores[name] = self._member(
                self.stores, StoreActor, name, node, StoreState(), max_concurrency=4, runtime_env=environment
            )
        replicas = {
            name: self._member(self.http_replicas, HttpActor, name, node, HttpState())
            for name, node in layout.http_replicas(nodes, settings, running, draining).items()
        }
        self._obstacle = _obstacle(nodes, settings)
        before: dict[str, Member[Any, Any]] = {**self.http_replicas, **self.engines, **self.stores}
        self.nodes = {node.id: node for node in nodes}
        self.stores, self.engines, self.http_replicas, self._inherited = stores, engines, replicas, set()
        for name in before.keys() - {*stores, *engines, *replicas}:
            threading.Thread(target=_stop, args=([before[name]],), name="evoke-stop", daemon=True).start()
        self._remove_groups()  # those of engines that have gone
        self._groups = groups

    def _remove_groups(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.popitem()[1])

    def _member(
        self,
        known: dict[str, Member[Actor, State]],
        kind: type[Actor],
        name: str,
        node: RayNode,
        state: State,
        **options: Any,
    ) -> Member[Actor, State]:
        """Finds the actor by its name, or starts it. Ray restarts one that crashes, but not one that was killed."""
        if name in known and not known[name].failed:
            return known[name]
        handle = start_actor(kind, name, node, self._deployment, **options)
        member = Member(handle, node.id, node.host, state)
        if old := known.get(name):
            member.false_starts, member.died_at, member.cause = old.false_starts, old.died_at, old.cause
        return member

    def _learn_stores(self) -> None:
        running = [store.state for store in self.stores.values() if store.state.store_id and store.answering]
        known = [self.membership, *(state.membership for state in running)]
        newest = max(known, key=lambda membership: membership.version)
        repaired, forgotten, drains = self._repaired, self._forgotten, self._drains
        self._repaired, self._forgotten, self._drains = None, frozenset(), {}
        addresses = {state.store_id: state.address for state in running}
        newest = (newest.repaired(repaired) if repaired else newest).without(forgotten)
        if running or newest.version:  # or this router's empty record could outrank those that the stores have saved
            self.membership = newest.revised(addresses, self._deployment.settings.replicas, drains)
            if self.shipper:
                self.membership = self.shipper.revised(self.membership, addresses)
            self._begin_interim(addresses)
        opened = [store for store in self.stores.values() if store.state.store_id]
        self.hosts = self.hosts | {store.state.store_id: store.host for store in opened}
        self.store_ids = self.store_ids | {store.node_id: store.state.store_id for store in opened}
        _log_changes("store", set(self.roster.addresses.values()), addresses.values())
        roster = self.membership.roster(addresses, self._deployment.secret)
        is_saved = all(state.membership.interim for state in running)
        roster = dataclasses.replace(roster, is_interim_saved=is_saved)
        self.roster = self.shipper.roster(self.membership, roster) if self.shipper else roster

    def _begin_interim(self, addresses: Mapping[str, str]) -> None:
        """It waits as a repair does, because new logs may then have fewer copies."""
        if not self.membership.roster(addresses).hides_logs(addresses):
            self._hidden_since = None
        elif self._hidden_since is None:
            self._hidden_since = time.monotonic()
        elif time.monotonic() - self._hidden_since >= self._deployment.settings.repair_after_seconds:
            self.membership = self.membership.with_interim(addresses)


def _start_shipper(settings: Settings) -> Shipper | None:
    if not settings.object_store:
        return None
    give_up_seconds = _REPAIRS_BEFORE_GIVING_UP * settings.repair_after_seconds
    shipper = Shipper(settings.object_store, settings.object_store_bytes, give_up_seconds, settings.transport)
    shipper.start()
    return shipper


def _obstacle(nodes: list[RayNode], settings: Settings) -> EvokeError | None:
    if not nodes and settings.labels:
        return InputError(f"no node has the labels {settings.node_labels}: start one with `ray start --labels`")
    if few := [node.gpus for node in nodes if 0 < node.gpus < settings.tensor_parallel_size]:
        return ModelError(f"tensor_parallel_size is {settings.tensor_parallel_size}, but a node has only {few[0]} GPUs")
    return None


def _stop(members: list[Member[Any, Any]]) -> None:
    closing = [member.handle.close.remote() for member in members if member.answering and member.is_started]
    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
    for member in members:
        kill(member.handle)


def _log_changes(kind: str, before: set[str], now: Iterable[str]) -> set[str]:
    for name in sorted(before ^ (now := set(now))):
        journal.log_event(kind, f"the {kind} {name} {'has joined' if name in now else 'has gone, or does not answer'}")
    return now
