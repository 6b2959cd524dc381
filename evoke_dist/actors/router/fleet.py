"""Keeps a store on every node and an engine on every GPU, and tells the engines which stores there are."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray
from ray.actor import ActorProxy
from ray.exceptions import RayActorError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from evoke_dist.actors.engine_actor import EngineActor
from evoke_dist.actors.protocol import Deployment, EngineState, StoreState
from evoke_dist.actors.ranks import placement_group
from evoke_dist.actors.remote import cause_of, kill
from evoke_dist.actors.store_actor import StoreActor
from evoke_dist.api.results import Progress
from evoke_dist.errors import EvokeError, ModelError, StoreError
from evoke_dist.store.folder import Membership
from evoke_dist.store.members import Roster
from evoke_dist.telemetry import journal

_ANSWER_SECONDS = 0.5  # a round waits this long; a slower answer is picked up by a later one
_SILENT_SECONDS = 10.0
_CLOSE_SECONDS = 300.0
_MAX_FALSE_STARTS = 3
_SAME_DEATH_SECONDS = 2.0  # one death can fail the calls of several rounds
# glibc never trims the top of a thread's own heap, where UCX connections that come and go leave megabytes.
_ONE_HEAP = {"env_vars": {"MALLOC_ARENA_MAX": "1"}}

Actor = TypeVar("Actor")
State = TypeVar("State", EngineState, StoreState)


@dataclass
class Member(Generic[Actor, State]):
    handle: ActorProxy[Actor]
    node_id: str
    host: str
    state: State
    pending: Any = None  # the call to `sync` that it has not answered yet
    asked_at: float = 0.0
    failed: bool = False
    false_starts: int = 0  # how often in a row it has died before it was ready
    died_at: float = 0.0
    cause: str = ""  # of its last failure

    @property
    def error(self) -> EvokeError | None:
        """Why it cannot start. It is started again all the same, because the cause may pass."""
        if self.state.error or self.false_starts < _MAX_FALSE_STARTS:
            return self.state.error
        kind, who = (ModelError, "engine") if isinstance(self.state, EngineState) else (StoreError, "store")
        return kind(f"the {who} did not start: {self.cause}")

    @property
    def answering(self) -> bool:
        return not self.failed and (self.pending is None or time.monotonic() - self.asked_at < _SILENT_SECONDS)


class Fleet:
    """One thread at a time may call `reconcile`. Others read the attributes, which are replaced, never edited."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.stores: dict[str, Member[StoreActor, StoreState]] = {}  # by actor name
        self.engines: dict[str, Member[EngineActor, EngineState]] = {}
        self.membership = Membership()
        self.roster = Roster({})
        self.hosts: dict[str, str] = {}  # of every store that has run, by its id
        self.store_ids: dict[str, str] = {}  # by node id: the last store that ran there, even while it restarts
        self._settled: Membership | None = None
        self._ready_names: set[str] = set()
        self._drains: dict[str, bool] = {}
        self._groups: dict[str, PlacementGroup] = {}  # by engine name
        self._too_few_gpus: ModelError | None = None

    def readiness(self) -> Progress | EvokeError | None:
        """Returns None once requests can be served. Until then, what the service waits for, or why it cannot start."""
        for members in (self.stores, self.engines):
            if (errors := [member.error for member in members.values()]) and all(errors):
                return errors[0]
        if self._too_few_gpus and not self.engines:
            return self._too_few_gpus
        if self.ready_engines() and self.roster.addresses:
            return None
        return next(filter(None, (engine.state.progress for engine in self.engines.values())), Progress("Starting"))

    def ready_engines(self) -> dict[str, Member[EngineActor, EngineState]]:
        return {name: engine for name, engine in self.engines.items() if engine.answering and engine.state.info}

    def serving_engines(self) -> dict[str, Member[EngineActor, EngineState]]:
        """The engines that may get work: the ready ones, except on nodes that are being drained."""
        draining = {store.node_id for store in self.stores.values() if store.state.store_id in self.roster.draining}
        ready = self.ready_engines()
        return {name: engine for name, engine in ready.items() if engine.node_id not in draining} or ready

    def reconcile(self) -> list[journal.Entry]:
        """Starts missing actors and exchanges state with all of them. Returns their events since the last round."""
        only = self._deployment.only_node
        nodes = [node for node in ray.nodes() if node["Alive"] and only in (None, node["NodeID"])]
        on_host = Counter(node["NodeManagerAddress"] for node in nodes)
        self._place(nodes)
        secret = self._deployment.secret
        entries = _ask(
            self.stores.values(), lambda store: store.handle.sync.remote(self.membership, on_host[store.host], secret)
        )
        self._learn_stores()
        idle = [name for name, engine in self.serving_engines().items() if not engine.state.requests]
        local = {store.node_id: store.state.store_id for store in self.stores.values()}
        entries += _ask(
            self.engines.values(),
            lambda engine: engine.handle.sync.remote(
                self.roster, local.get(engine.node_id), [name for name in idle if self.engines[name] is not engine]
            ),
        )
        self._ready_names = _log_changes(
            "engine", self._ready_names, [e.state.info.name for e in self.ready_engines().values() if e.state.info]
        )
        return entries

    def set_draining(self, store_id: str, draining: bool) -> None:
        """Takes effect in the next round. It must not be called during a round."""
        self._drains[store_id] = draining

    def settle(self, stores: tuple[str, ...], log_copies: int) -> None:
        """Records that every log has this many copies on these stores, so that no other store is waited for."""
        self._settled = Membership(0, stores, log_copies)

    def close(self) -> None:
        """Engines hand their last blocks to the stores, and the stores write theirs to disk."""
        for members in (list(self.engines.values()), list(self.stores.values())):
            closing = [
                member.handle.close.remote() for member in members if member.answering and _holds_data(member.state)
            ]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
            for member in members:
                kill(member.handle)
        self._remove_groups()

    def _place(self, nodes: list[dict[str, Any]]) -> None:
        stores, engines, groups, ranks = {}, {}, {}, self._deployment.settings.tensor_parallel_size
        environment = None if self._deployment.only_node else _ONE_HEAP  # a lone store has no UCX, and starts sooner
        for node in nodes:
            name = f"store-{node['NodeID']}"
            stores[name] = self._member(
                self.stores, StoreActor, name, node, StoreState(), max_concurrency=4, runtime_env=environment
            )
            gpus = 0 if self._deployment.settings.device == "cpu" else int(node["Resources"].get("GPU", 0))
            for index in range(gpus // ranks if gpus else node["Resources"].get("CPU", 0) > 0):
                name, placed = f"engine-{node['NodeID']}-{index}", dict[str, Any]()
                if ranks > 1:
                    place = f"{self._deployment.namespace}-{name}", node["NodeID"], ranks, bool(gpus)
                    known = self._groups.pop(name) if name in self._groups else None
                    groups[name] = known or placement_group(*place, is_detached=not self._deployment.only_node)
                    placed["scheduling_strategy"] = PlacementGroupSchedulingStrategy(groups[name], 0)
                engines[name] = self._member(
                    self.engines, EngineActor, name, node, EngineState(), num_gpus=min(gpus, 1), **placed
                )
            if 0 < gpus < ranks:
                self._too_few_gpus = ModelError(f"tensor_parallel_size is {ranks}, but a node has only {gpus} GPUs")
        self._remove_groups()  # those of nodes that have gone
        self.stores, self.engines, self._groups = stores, engines, groups

    def _remove_groups(self) -> None:
        while self._groups:
            ray.util.remove_placement_group(self._groups.popitem()[1])

    def _member(
        self,
        known: dict[str, Member[Actor, State]],
        kind: type[Actor],
        name: str,
        node: dict[str, Any],
        state: State,
        **options: Any,
    ) -> Member[Actor, State]:
        """Finds the actor by its name, or starts it. Ray restarts one that crashes, but not one that was killed."""
        if name in known and not known[name].failed:
            return known[name]
        handle: ActorProxy[Actor] = (
            ray.remote(kind)
            .options(
                name=name,
                namespace=self._deployment.namespace,
                get_if_exists=True,
                lifetime=None if self._deployment.only_node else "detached",
                max_restarts=-1,
                num_cpus=0,
                enable_task_events=False,  # or Ray's head would keep a record of every call
                **{"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)} | options,
            )
            .remote(self._deployment)
        )
        member = Member(handle, node["NodeID"], node["NodeManagerAddress"], state)
        if old := known.get(name):
            member.false_starts, member.died_at, member.cause = old.false_starts, old.died_at, old.cause
        return member

    def _learn_stores(self) -> None:
        running = [store.state for store in self.stores.values() if store.state.store_id and store.answering]
        known = [self.membership, *(state.membership for state in running)]
        newest = max(known, key=lambda membership: membership.version)
        stores, copies = {*newest.stores}, newest.log_copies
        if self._settled:
            stores, copies, self._settled = {*self._settled.stores}, self._settled.log_copies, None
        drains, self._drains = dict.fromkeys(newest.draining, True) | self._drains, {}
        draining = frozenset(id for id in drains if drains[id])
        addresses = {state.store_id: state.address for state in running}
        stores.update(addresses.keys() - draining)
        replicas = self._deployment.settings.replicas
        if draining:
            replicas = max(min(replicas, len(stores - draining)), 1)
        wanted = Membership(newest.version, tuple(sorted(stores)), min(copies, replicas), tuple(sorted(draining)))
        self.membership = newest if wanted == newest else dataclasses.replace(wanted, version=newest.version + 1)
        opened = [store for store in self.stores.values() if store.state.store_id]
        self.hosts = self.hosts | {store.state.store_id: store.host for store in opened}
        self.store_ids = self.store_ids | {store.node_id: store.state.store_id for store in opened}
        _log_changes("store", set(self.roster.addresses.values()), addresses.values())
        absent = frozenset(stores) - addresses.keys()
        self.roster = Roster(addresses, replicas, absent, wanted.log_copies, draining, self._deployment.secret)


def _log_changes(kind: str, before: set[str], now: Iterable[str]) -> set[str]:
    for name in sorted(before ^ (now := set(now))):
        journal.log_event(kind, f"the {kind} {name} {'has joined' if name in now else 'has gone, or does not answer'}")
    return now


def _holds_data(state: EngineState | StoreState) -> bool:
    return bool(state.info if isinstance(state, EngineState) else state.store_id)


def _ask(members: Iterable[Member[Actor, State]], call: Callable[[Member[Actor, State]], Any]) -> list[journal.Entry]:
    members, entries = list(members), []
    for member in members:
        if member.pending is None:
            member.pending, member.asked_at = call(member), time.monotonic()
    awaited = [member.pending for member in members if member.answering]
    ray.wait(awaited, num_returns=len(awaited), timeout=_ANSWER_SECONDS)
    for member in members:
        if ray.wait([member.pending], timeout=0)[0]:
            answer, member.pending = member.pending, None
            try:
                member.state, member.failed = ray.get(answer), False
            except RayError as error:
                member.failed, member.cause = True, cause_of(error)
                if time.monotonic() - member.died_at > _SAME_DEATH_SECONDS:
                    member.died_at = time.monotonic()
                    member.false_starts += not _holds_data(member.state)
                if isinstance(error, RayActorError) and error.actor_init_failed:  # it would raise again
                    member.false_starts = _MAX_FALSE_STARTS
                continue
            entries += member.state.entries
            if _holds_data(member.state):
                member.false_starts = 0
    return entries
