"""What the actors and their clients say to one another."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evoke_dist.api.results import EngineInfo, Event, Progress
from evoke_dist.config import Settings
from evoke_dist.errors import EvokeError
from evoke_dist.serving.access import Access
from evoke_dist.store.folder import Membership
from evoke_dist.telemetry.journal import Entry

NAMESPACE, ROUTER = "evoke", "router"

Handle = Any  # an actor's handle, from Ray or from Ray Client


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    access: Access
    only_node: str | None = None  # set for an embedded service, which also ends with its client
    home: str | None = None  # the user's own, where Ray's daemons were given another
    namespace: str = NAMESPACE  # of the actors' names
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)  # that the stores demand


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
    entries: Sequence[Entry] = ()  # of its journal, since it was last asked


@dataclass(frozen=True)
class StoreState:
    store_id: str = ""
    address: str = ""
    membership: Membership = field(default_factory=Membership)
    error: EvokeError | None = None
    entries: Sequence[Entry] = ()
