"""Everything that can be asked of an engine, as typed messages. Clients import this module, so it needs no torch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from evoke_dist.api.handle import RequestHandle
from evoke_dist.api.history import History, StoredTurns
from evoke_dist.api.requests import Addition, Question, RawPrompt, SessionOptions, SourceFile
from evoke_dist.api.results import Added, Attachment, CountedReply, Event, Reply, SessionInfo

if TYPE_CHECKING:
    from evoke_dist.blocks.keys import KeySpace
    from evoke_dist.engine.engine import Engine
    from evoke_dist.engine.ingest.segments import Segment
    from evoke_dist.engine.scheduler.request import RequestInfo
    from evoke_dist.engine.session_handler import SessionHandler

T = TypeVar("T")

_PREFIX_CHARACTERS = 1024


@dataclass(frozen=True)
class Call(Generic[T]):
    """A call whose result is a T. The session's name and tenant choose the engine."""

    options: SessionOptions

    @property
    def prefix(self) -> bytes | None:
        """A digest of how its prompt begins. A new session goes to the engine that saw it last, unless that is busy."""
        return None

    async def run(self, engine: "Engine", request: "RequestInfo") -> T:
        """Runs on the engine's scheduler. By default it locks and opens an existing session, and calls `apply`."""
        async with engine.session(self.options, request) as session:
            return await self.apply(session, request)

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> T:
        raise NotImplementedError


class Submit(Protocol):
    """Starts a call on its session's engine. `emit` receives its events on another thread, and must not block."""

    def __call__(
        self, call: Call[T], emit: Callable[[Event], None] | None = None, request_id: str | None = None
    ) -> RequestHandle[T]: ...


class Open(Call[SessionInfo]):
    """Creates or resumes a session, and applies the options that are not None."""

    async def run(self, engine: "Engine", request: "RequestInfo") -> SessionInfo:
        return await engine.open(self.options, request)


class Describe(Call[SessionInfo]):
    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> SessionInfo:
        return session.info()


class ListFiles(Call[dict[str, SourceFile]]):
    """Where each source was read from, by name."""

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> dict[str, SourceFile]:
        return await session.source_files()


@dataclass(frozen=True)
class Add(Call[Added]):
    addition: Addition

    async def run(self, engine: "Engine", request: "RequestInfo") -> Added:
        async with engine.session(self.options, request, creates=True) as session:
            added = await session.add(self.addition, request)
            await engine.eraser.erase_removed(session)  # it may have replaced a source
            return added


@dataclass(frozen=True)
class Remove(Call[None]):
    source: str

    async def run(self, engine: "Engine", request: "RequestInfo") -> None:
        async with engine.session(self.options, request) as session:
            await session.remove(self.source, request)
            await engine.eraser.erase_removed(session)


@dataclass(frozen=True)
class Ask(Call[Reply]):
    question: Question

    async def run(self, engine: "Engine", request: "RequestInfo") -> Reply:
        async with engine.session(self.options, request, creates=self.question.remember) as session:
            return (await session.answer(self.question, request))[0]


@dataclass(frozen=True)
class Recall(Call[None]):
    source: str

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> None:
        await session.recall(self.source, request)


@dataclass(frozen=True)
class Prefetch(Call[None]):
    text_or_name: str

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> None:
        source = session.transcript.source(self.text_or_name)
        await session.prefetcher.hint((source and source.name) or self.text_or_name.rstrip())


@dataclass(frozen=True)
class Pin(Call[None]):
    source: str
    pinned: bool

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> None:
        await session.pin(self.source, self.pinned, request)


@dataclass(frozen=True)
class Evict(Call[int]):
    """Takes a source, or all unprotected text, out of the hot tier. The result is the number of blocks."""

    source: str | None

    async def run(self, engine: "Engine", request: "RequestInfo") -> int:
        return await engine.evict(self.options, self.source, request)


class Release(Call[None]):
    """Takes a session out of the hot tier and out of memory. Its next request opens it again."""

    async def run(self, engine: "Engine", request: "RequestInfo") -> None:
        await engine.release(self.options)


@dataclass(frozen=True)
class Delete(Call[set[bytes]]):
    """The result has the keys of the blocks that were erased or, with `keeps_kv`, of those that stay as a cache."""

    idle_seconds: float = 0  # a session with a newer message than this is kept
    keeps_kv: bool = False

    async def run(self, engine: "Engine", request: "RequestInfo") -> set[bytes]:
        return await engine.delete(self.options, request, self.idle_seconds, self.keeps_kv)


class Settle(Call[None]):
    """Takes removed text out of a session's log now."""

    async def run(self, engine: "Engine", request: "RequestInfo") -> None:
        await engine.settle(self.options, request)


@dataclass(frozen=True)
class Chat(Call[CountedReply]):
    """Answers the last message of a history that the client keeps. `question` gives the sampling settings."""

    history: History
    question: Question

    @property
    def prefix(self) -> bytes:
        texts = (self.history.system or "", self.history.tools or "", self.history.messages[0].text)
        beginning = "".join(text[:_PREFIX_CHARACTERS] for text in texts)[:_PREFIX_CHARACTERS]
        return hashlib.sha256(beginning.encode(errors="replace")).digest()[:16]

    async def run(self, engine: "Engine", request: "RequestInfo") -> CountedReply:
        return await engine.chat(self.options, self.history, self.question, request)


@dataclass(frozen=True)
class CountTokens(Call[int]):
    """The size of the prompt that the same `Chat` would have. It creates no session."""

    history: History
    question: Question

    async def run(self, engine: "Engine", request: "RequestInfo") -> int:
        return await engine.count_tokens(self.history, self.question)


@dataclass(frozen=True)
class ListTurns(Call[list[StoredTurns]]):
    """For each of these sessions, its turns' keys and whose they are."""

    sessions: list[str]

    async def run(self, engine: "Engine", request: "RequestInfo") -> list[StoredTurns]:
        return [await engine.list_turns(self.options.tenant, name) for name in self.sessions]


@dataclass(frozen=True)
class Attach(Call[None]):
    """Stores data with a reply, given the reply's id and the data."""

    key: str
    attached: tuple[int, bytes]

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> None:
        await session.attach(self.key, self.attached, request)


@dataclass(frozen=True)
class DeleteAttachment(Call[None]):
    key: str
    with_turns: bool  # as in Eraser.delete_attachment

    async def run(self, engine: "Engine", request: "RequestInfo") -> None:
        async with engine.session(self.options, request) as session:
            await engine.eraser.delete_attachment(session, self.key, self.with_turns, request.id)


@dataclass(frozen=True)
class ReadAttachment(Call[Attachment | None]):
    key: str

    async def apply(self, session: "SessionHandler", request: "RequestInfo") -> Attachment | None:
        return session.attachment(self.key)


@dataclass(frozen=True)
class Complete(Call[CountedReply]):
    """Continues a raw prompt. It creates no session."""

    question: Question
    raw: RawPrompt = field(default_factory=RawPrompt)

    async def run(self, engine: "Engine", request: "RequestInfo") -> CountedReply:
        return await engine.complete(self.options, self.question, self.raw, request)


@dataclass(frozen=True)
class Tokenize(Call[list[tuple[int, int, int, bool]]]):
    """Gives each token's id, its start and end in the text, and whether it is special."""

    text: str

    async def run(self, engine: "Engine", request: "RequestInfo") -> list[tuple[int, int, int, bool]]:
        return await engine.tokenize(self.text)


@dataclass(frozen=True)
class Detokenize(Call[str]):
    """The text of a prompt's tokens, the special ones included."""

    tokens: tuple[int, ...]

    async def run(self, engine: "Engine", request: "RequestInfo") -> str:
        return await engine.detokenize(self.tokens)


@dataclass(frozen=True)
class ReadSegment(Call[int]):
    """Reads a segment of another engine's document into the store. The result is the number of tokens prefilled."""

    space: "KeySpace"
    segment: "Segment"

    async def run(self, engine: "Engine", request: "RequestInfo") -> int:
        return await engine.read_segment(self.space, self.segment)
