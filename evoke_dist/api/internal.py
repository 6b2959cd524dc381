"""The calls that only the service's own parts make. No route takes them from a client."""

import hashlib
from dataclasses import dataclass
from typing import Protocol, TypeVar

from evoke_client.api.calls import Call, EngineCall
from evoke_client.api.requests import Question
from evoke_client.api.results import Attachment, CountedReply, Progress
from evoke_client.background import RequestHandle
from evoke_client.errors import EvokeError
from evoke_client.transport import Emit
from evoke_dist.api.history import History, StoredTurns

T = TypeVar("T")

REPLAY_TOKENS = 256  # the default of that setting
_PREFIX_CHARACTERS = 1024


class Submit(Protocol):
    """Starts a call, and returns at once. `emit` receives its events on another thread, and must not block."""

    def __call__(self, call: Call[T], emit: Emit | None = None, request_id: str | None = None) -> RequestHandle[T]: ...


@dataclass(frozen=True)
class Pin(EngineCall[None]):
    source: str
    pinned: bool


@dataclass(frozen=True)
class Evict(EngineCall[int]):
    """Takes a source, or all unprotected text, out of the hot tier. The result is the number of blocks."""

    source: str | None


@dataclass(frozen=True)
class Erase(EngineCall[set[bytes]]):
    """Like `Delete`. The result has the keys of the blocks that were erased or, with `keeps_kv`, that stay."""

    idle_seconds: float = 0  # a session with a newer message than this is kept
    keeps_kv: bool = False
    if_expired: bool = False  # a session whose time to live has not run out is kept
    closes_session = True


class Settle(EngineCall[None]):
    """Takes removed text out of a session's log now."""


@dataclass(frozen=True)
class Chat(EngineCall[CountedReply]):
    """Answers the last message of a history that the client keeps. `question` gives the sampling settings."""

    history: History
    question: Question

    @property
    def prefix(self) -> bytes:
        texts = (self.history.system or "", self.history.tools or "", self.history.messages[0].text)
        beginning = "".join(text[:_PREFIX_CHARACTERS] for text in texts)[:_PREFIX_CHARACTERS]
        return hashlib.sha256(beginning.encode(errors="replace")).digest()[:16]


@dataclass(frozen=True)
class CountTokens(EngineCall[int]):
    """The size of the prompt that the same `Chat` would have. It creates no session."""

    history: History
    question: Question


@dataclass(frozen=True)
class ListTurns(EngineCall[list[StoredTurns]]):
    """For each of these sessions, its turns' keys and whose they are."""

    sessions: list[str]


@dataclass(frozen=True)
class Attach(EngineCall[None]):
    """Stores data with a reply, given the reply's id and the data."""

    key: str
    attached: tuple[int, bytes]


@dataclass(frozen=True)
class DeleteAttachment(EngineCall[None]):
    key: str
    with_turns: bool  # as in Eraser.delete_attachment


@dataclass(frozen=True)
class ReadAttachment(EngineCall[Attachment | None]):
    key: str


@dataclass(frozen=True)
class ReadAttachments(EngineCall[list[bytes]]):
    """The data of those that exist."""

    keys: tuple[str, ...]


@dataclass(frozen=True)
class Tokenize(EngineCall[list[tuple[int, int, int, bool]]]):
    """Gives each token's id, its start and end in the text, and whether it is special."""

    text: str


@dataclass(frozen=True)
class Detokenize(EngineCall[str]):
    """The text of a prompt's tokens, the special ones included."""

    tokens: tuple[int, ...]


# The router runs the rest.


class Readiness(Call[Progress | EvokeError | None]):
    """What the service still waits for, or why it cannot start. None means that it is ready."""


@dataclass(frozen=True)
class Health:
    takes_turns: bool  # at least of the sessions that it names itself
    opens_named_sessions: bool  # at least some
    problem: str = ""


class CheckHealth(Call[Health]):
    pass


@dataclass(frozen=True)
class FoundSessions(Call[list[str]]):
    """Like `ListSessions`, but it leaves out what only absent stores have, instead of failing."""

    tenant: str


class Metrics(Call[bytes]):
    pass


@dataclass(frozen=True)
class Stores:
    addresses: dict[str, str]  # by id, of those that take new blocks
    replicas: int
    secret: str


class ListStores(Call[Stores]):
    pass


@dataclass(frozen=True)
class RoutedSessions(Call[list[str]]):
    """The latest few sessions named `FOLDER/...` that any client has used."""

    tenant: str
    folder: str
