"""An actor that the router keeps running, and the exchange of state with it in each round."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray
from ray.actor import ActorProxy
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_client.errors import EvokeError, ModelError, StoreError
from evoke_dist.actors.protocol import Deployment, EngineState, HttpState, StoreState
from evoke_dist.actors.remote import cause_of
from evoke_dist.actors.router.layout import RayNode
from evoke_dist.telemetry import journal

_ANSWER_SECONDS = 0.5  # a round waits this long; a slower answer is picked up by a later one
_SILENT_SECONDS = 10.0
_MAX_FALSE_STARTS = 3
_SAME_DEATH_SECONDS = 2.0  # one death can fail the calls of several rounds
_KINDS = {
    EngineState: (ModelError, "engine"),
    StoreState: (StoreError, "store"),
    HttpState: (EvokeError, "HTTP replica"),
}

Actor = TypeVar("Actor")
State = TypeVar("State", EngineState, StoreState, HttpState)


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
        kind, who = _KINDS[type(self.state)]
        return kind(f"the {who} did not start: {self.cause}")

    @property
    def is_started(self) -> bool:
        if isinstance(state := self.state, EngineState):
            return bool(state.info)
        return bool(state.store_id if isinstance(state, StoreState) else state.url)

    @property
    def answering(self) -> bool:
        return not self.failed and self.silent_seconds < _SILENT_SECONDS

    @property
    def silent_seconds(self) -> float:
        return 0.0 if self.pending is None else time.monotonic() - self.asked_at


def start_actor(
    kind: type[Actor], name: str, node: RayNode, deployment: Deployment, **options: Any
) -> ActorProxy[Actor]:
    """If an actor has that name already, it is returned."""
    handle: ActorProxy[Actor] = (
        ray.remote(kind)
        .options(
            name=name,
            namespace=deployment.namespace,
            get_if_exists=True,
            lifetime=None if deployment.only_node else "detached",
            max_restarts=-1,
            num_cpus=0,
            enable_task_events=False,  # or Ray's head would keep a record of every call
            **{"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)} | options,
        )
        .remote(deployment)
    )
    return handle


def ask(members: Iterable[Member[Actor, State]], call: Callable[[Member[Actor, State]], Any]) -> list[journal.Entry]:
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
                    member.false_starts += not member.is_started
                if isinstance(error, RayActorError) and error.actor_init_failed:  # it would raise again
                    member.false_starts = _MAX_FALSE_STARTS
                continue
            entries += member.state.entries
            if member.is_started:
                member.false_starts = 0
    return entries
