"""The messages that the actors and their clients exchange. The calls here are the router's."""

import os
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evoke_client.api.calls import Call, EngineCall
from evoke_client.api.requests import Identity
from evoke_client.api.results import EngineInfo, Event, Progress
from evoke_client.errors import EvokeError
from evoke_dist.config import Settings
from evoke_dist.policies.names import PolicyFinder
from evoke_dist.serving.access import Access
from evoke_dist.store.members import Roster
from evoke_dist.store.membership import Membership
from evoke_dist.telemetry.journal import Entry

NAMESPACE, ROUTER = "evoke", "router"


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    access: Access
    only_node: str | None = None  # set for an embedded service, which also ends with its client
    home: str | None = None  # the user's home folder, if Ray's daemons were given a private one
    namespace: str = NAMESPACE  # of the actors' names
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)  # the stores require it
    policy_folders: tuple[str, ...] = ()  # the user's folders, from which only a custom policy may be imported
    keys_path: Path | None = None  # where the router finds the keys file, if it was deployed from its node
    hub_token: str | None = field(default=None, repr=False)  # the user's, for gated and private models

    def set_up_hub(self) -> None:
        """Each actor that reads the model's files calls this before it imports the hub's client."""
        given = {"HOME": self.home, "HF_TOKEN": self.hub_token, "HF_HUB_DISABLE_TELEMETRY": "1"}  # the cache is in HOME
        os.environ.update({name: value for name, value in given.items() if value is not None})

    def set_up_imports(self) -> None:
        """Each actor that loads policies calls this as it starts."""
        sys.meta_path.insert(0, PolicyFinder(self.policy_folders))
        os.environ["PYTHONSAFEPATH"] = "1"  # or a library's `python -c` would import from the working directory


@dataclass(frozen=True)
class Route:
    engine: str  # the actor's name
    epoch: str  # changes whenever the session may have been on another engine
    is_cached: bool = False  # the client remembered it, and did not ask the router


@dataclass(frozen=True)
class Attempt:
    """One try at a request, on one engine."""

    id: str
    mailbox: str
    request_id: str
    route: Route
    call: EngineCall[Any]
    streams: bool  # whether the client wants its events


@dataclass(frozen=True)
class Update:
    """An attempt's new events and, once it is done, its result or error."""

    events: list[Event] = field(default_factory=list)
    done: bool = False
    result: Any = None
    error: EvokeError | None = None
    is_shed: bool = False  # the engine is overloaded or draining, so the session should move


@dataclass(frozen=True)
class ClusterNews:
    """What the router tells an engine in each round."""

    roster: Roster
    local_store: str | None
    peers: list[str]  # all other engines that have started
    idle_peers: list[str]
    is_draining: bool
    excess: int  # how many idle sessions it should send elsewhere, as their next requests arrive


@dataclass(frozen=True)
class EngineState:
    info: EngineInfo | None = None  # once it is ready
    progress: Progress | None = None
    error: EvokeError | None = None
    requests: int = 0
    load: int = 0  # those of them that do not just wait for another request of their session
    entries: Sequence[Entry] = ()  # its events since the last round


@dataclass(frozen=True)
class StoreState:
    store_id: str = ""
    address: str = ""
    membership: Membership = field(default_factory=Membership)
    error: EvokeError | None = None
    entries: Sequence[Entry] = ()


@dataclass(frozen=True)
class HttpState:
    url: str = ""  # once it is serving
    node_address: str = ""
    error: EvokeError | None = None
    entries: Sequence[Entry] = ()


@dataclass(frozen=True)
class FindRoute(Call[Route | None]):
    """The result is None while no engine is running."""

    session: Identity
    avoid: str | None
    prefix: bytes | None


@dataclass(frozen=True)
class DropRoute(Call[None]):
    session: Identity


@dataclass(frozen=True)
class ReportAbandoned(Call[None]):
    session: Identity
    request_id: str
    cause: str


@dataclass(frozen=True)
class RecordEvents(Call[None]):
    entries: list[Entry]


class GetDeployment(Call[Deployment]):
    """The result lacks the hub's token."""


class GetNodeId(Call[str]):
    pass


@dataclass(frozen=True)
class Listen(Call[str]):
    """Serves inspection at this address too."""

    host: str
    port: int


@dataclass(frozen=True)
class StopListening(Call[None]):
    address: str


class ForgetAbsentStores(Call[None]):
    """Stops waiting for the absent stores. Data that only they had is lost."""
