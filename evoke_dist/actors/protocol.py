"""What the actors and their clients say to one another."""

from dataclasses import dataclass, field
from typing import Any

from evoke_dist.config import Settings
from evoke_dist.errors import EvokeError
from evoke_dist.results import EngineInfo, Event, Progress

NAMESPACE, ROUTER = "evoke", "router"

Handle = Any  # an actor's handle, from Ray or from Ray Client


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    only_node: str | None = None  # set for an embedded service, which also ends with its client
    home: str | None = None  # the user's own, where Ray's daemons were given another
    namespace: str = NAMESPACE  # of the actors' names


@dataclass(frozen=True)
class Route:
    engine: str  # the actor's name
    tenure: str  # changes whenever the session may have been on another engine


@dataclass(frozen=True)
class Request:
    id: str
    tenure: str
    method: str  # of Engine
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Update:
    events: list[Event] = field(default_factory=list)
    done: bool = False
    result: Any = None
    error: EvokeError | None = None


@dataclass(frozen=True)
class EngineState:
    info: EngineInfo | None = None  # once it is ready
    progress: Progress | None = None
    error: EvokeError | None = None
    requests: int = 0


@dataclass(frozen=True)
class Membership:
    """Which stores may hold logs. Every store keeps a copy, so that a new router can tell who is missing."""

    version: int = 0
    stores: tuple[str, ...] = ()
    log_copies: int = 1


@dataclass(frozen=True)
class StoreState:
    store_id: str = ""
    address: str = ""
    membership: Membership = Membership()
    error: EvokeError | None = None
