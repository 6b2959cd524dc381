"""A log entry's payload: everything that one request changed. docs/formats.md describes the encoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

import msgpack
import numpy as np

from evoke_dist.api.requests import SourceFile
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import Summary
from evoke_dist.documents.outline import Outline, Section
from evoke_dist.documents.places import assign_places
from evoke_dist.engine.session.folded_history import FoldedHistory
from evoke_dist.engine.session.message import Message
from evoke_dist.errors import DamagedError, StoreError

VERSION = 1
_PARTS = ("opener", "title", "blocks", "closer")
_CACHES_ID = 2**63  # the id under which an entry refers to a token policy's caches


@dataclass(frozen=True)
class Setup:
    """A session's settings. The field names are part of the stored format."""

    budget: int | None  # None follows the engine's default
    policy: str
    codec: str
    system: str | None
    dialect: str  # a fingerprint of the tokenizer, chat template and embedder that made the spans
    tools: str | None = None  # JSON
    drifting: bool = False  # the client changed the system prompt or trimmed the history, and the KV was kept
    token_bytes: int = 0  # of raw KV, on the engine that last had the session
    template_options: str | None = None  # JSON

    @property
    def preamble(self) -> tuple[str | None, str | None]:
        return self.system, self.tools

    @property
    def tokenizer(self) -> str:
        """The part of the dialect that the tokens, and so the KV, depend on."""
        return self.dialect.partition(" ")[0]


@dataclass(frozen=True)
class Scores:
    """How a remembered turn used the blocks, by span id."""

    attention: dict[int, float]
    matches: dict[int, float]
    recalled: list[int]


@dataclass
class Change:
    setup: Setup | None = None
    removed: list[int] = field(default_factory=list)  # message ids
    messages: list[Message] = field(default_factory=list)
    remaps: dict[int, BlockKey] = field(default_factory=dict)  # new keys, by span id
    scores: Scores | None = None
    focus: int | None = None  # the source that the next turn must attend to
    pins: dict[int, bool] = field(default_factory=dict)  # by message id
    files: dict[str, SourceFile] = field(default_factory=dict)  # by source name
    folded: FoldedHistory | None = None
    trace: dict[str, Any] | None = None  # of a turn, for operators
    outcome: dict[str, Any] | None = None  # the request's result, which a retry gets again
    labels: dict[str, str] = field(default_factory=dict)  # for operators: `user` and `parent`
    attachments: dict[str, tuple[int, bytes] | None] = field(
        default_factory=dict
    )  # a reply's id and data; None deletes

    def references(self, gone: list[Message]) -> dict[int, bytes]:
        """The block keys that the store must keep, by span or message id. An empty value releases an id's keys."""
        references: dict[int, bytes] = {**self.remaps}
        for message in gone:
            references |= dict.fromkeys((message.id, *(span.id for span in message.spans)), b"")
        for message in self.messages:
            references[message.id] = b"".join(message.summary_keys)
            references |= {span.id: span.key for span in message.spans if span.key}
        if self.folded:
            references[_CACHES_ID] = b"".join(self.folded.keys)
        return references

    def encode(self) -> bytes:
        fields = {
            "version": VERSION,
            "setup": self.setup and asdict(self.setup),
            "removed": self.removed,
            "messages": [_encode_message(message) for message in self.messages],
            "remaps": self.remaps,
            "scores": self.scores and asdict(self.scores),
            "focus": self.focus,
            "folded": self.folded and self.folded.encode(),
            "pins": self.pins,
            "files": {name: asdict(file) for name, file in self.files.items()},
            "trace": self.trace,
            "outcome": self.outcome,
        }
        optional = {"labels": self.labels, "attachments": self.attachments}
        return bytes(msgpack.packb(fields | {name: value for name, value in optional.items() if value}))

    @staticmethod
    def decode(payload: bytes) -> "Change":
        with validating():
            return Change._from(msgpack.unpackb(payload, strict_map_key=False))

    @staticmethod
    def _from(fields: dict[str, Any]) -> "Change":
        if fields["version"] != VERSION:
            raise StoreError(f"a session's log has format {fields['version']!r:.20}, not {VERSION}: upgrade evoke-dist")
        return Change(
            setup=fields["setup"] and Setup(**fields["setup"]),
            removed=fields["removed"],
            messages=[_decode_message(message) for message in fields["messages"]],
            remaps=fields["remaps"],
            scores=fields["scores"] and Scores(**fields["scores"]),
            focus=fields["focus"],
            folded=FoldedHistory.decode(fields["folded"]) if fields.get("folded") else None,
            pins=fields["pins"],
            files={
                name: SourceFile(**file | {"names": tuple(file["names"])})
                for name, file in fields.get("files", {}).items()
            },
            trace=fields["trace"],
            outcome=fields["outcome"],
            labels={name: str(value) for name, value in fields.get("labels", {}).items()},
            attachments={name: it and (int(it[0]), bytes(it[1])) for name, it in fields.get("attachments", {}).items()},
        )


@contextmanager
def validating() -> Iterator[None]:
    """Turns any error that a malformed entry causes into DamagedError."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException) as error:
        raise DamagedError(
            f"an entry of a session's log is not valid ({type(error).__name__}: {error!s:.80})"
        ) from None


def _encode_message(message: Message) -> dict[str, Any]:
    def encode(span: Summary) -> list[Any]:
        embedding = None if span.embedding is None else span.embedding.astype("<f2").tobytes()
        return [span.id, span.tokens.astype("<i4").tobytes(), None if span.framing else span.text, span.key, embedding]

    head = {name: getattr(message, name) for name in ("id", "role", "name", "pinned", "priority", "mark", "time")}
    head |= {"outline": astuple(message.outline)} | ({"file": message.file} if message.file else {})
    return head | {part: [encode(span) for span in getattr(message, part)] for part in _PARTS}


def _decode_message(fields: dict[str, Any]) -> Message:
    sections, *numbering = fields.pop("outline", [()])
    message = Message(**{name: value for name, value in fields.items() if name not in _PARTS})
    message.outline = Outline(tuple(Section(*each) for each in sections), *numbering)
    for part in _PARTS:
        for id, tokens, text, key, embedding in fields.get(part, ()):
            span = message.span(id, np.frombuffer(tokens, "<i4"), text)
            span.key, span.embedding = key, None if embedding is None else np.frombuffer(embedding, "<f2")
            getattr(message, part).append(span)
    assign_places(message.blocks, message.outline)
    return message
