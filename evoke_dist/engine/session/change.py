"""A log entry's payload: everything that one request changed. docs/formats.md describes the encoding."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

import msgpack
import numpy as np

from evoke_client.api.requests import SourceFile
from evoke_client.errors import DamagedError, StoreError
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import Summary
from evoke_dist.context.messages import Message
from evoke_dist.documents.outline import Outline, Section
from evoke_dist.documents.places import assign_places
from evoke_dist.engine.session.folded_history import FoldedHistory

VERSION = 3
_PARTS = ("opener", "title", "blocks", "closer")
CACHES_ID = 2**63  # the id under which an entry refers to a token policy's caches
_LARGEST_REPORT_BYTES = 1 << 28
# What most turns' reports say, for zlib to refer to. It is part of the stored format, so it must never change.
_REPORT_WORDS = (
    b"request_id time question answer remembered seconds waiting search restore prefill decode other evicted_blocks "
    b"context_tokens prefilled_tokens restored_tokens prefetched_tokens recomputed_tokens generated_tokens "
    b"peak_hot_tokens first_token_seconds restore_seconds prefill_seconds decode_seconds context_share stats text "
    b"finish_reason length stop_string logprobs prompt_logprobs others attention matches recalled passed_over evicted "
    b"it came first in the policy's order the policy did not choose it the policy chose it it matches the question "
    b"span reason tier score meaning words terms"
)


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
    ttl_seconds: int = 0  # 0 is for ever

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


@dataclass(frozen=True)
class Carried:
    """What a snapshot carries over from the entries that it replaces. The field names are part of the stored format."""

    turns: int
    next_id: int
    traced_reply: int | None
    pinned: list[int]  # message ids, in the order of the working set
    usage: dict[int, tuple[Any, ...]]  # the fields of `Usage`, by span id
    outcomes: dict[str, dict[str, Any]]  # by request id

    @staticmethod
    def decode(stored: dict[str, Any]) -> "Carried":
        """Older snapshots also have fields that are now worked out from the messages."""
        return Carried(**{name: stored[name] for name in Carried.__dataclass_fields__})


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
    labels: dict[str, str] = field(default_factory=dict)  # a chat's `user` and `cache_key`, and a fork's `parent`
    attachments: dict[str, tuple[int, bytes] | None] = field(default_factory=dict)  # a reply's id and data, or None
    carried: Carried | None = None  # in a snapshot's last entry
    traces: dict[int, bytes] = field(default_factory=dict)  # in a snapshot: as in Traces
    widened: dict[int, int] = field(default_factory=dict)  # new values of `wide_blocks`, by message id

    @property
    def removes_text(self) -> bool:
        return bool(self.removed) or None in self.attachments.values()

    def references(self, gone: list[Message]) -> dict[int, bytes]:
        """The block keys that the store must keep, by span or message id. An empty value releases an id's keys."""
        references: dict[int, bytes] = {**self.remaps}
        for message in gone:
            references |= dict.fromkeys((message.id, *(span.id for span in message.spans)), b"")
        for message in self.messages:
            references[message.id] = b"".join(message.summary_keys)
            references |= {span.id: span.key for span in message.spans if span.key}
        if self.folded:
            references[CACHES_ID] = b"".join(self.folded.keys)
        return references

    def encode(self) -> bytes:
        report = {"scores": self.scores and vars(self.scores), "trace": self.trace, "outcome": self.outcome}
        packer = zlib.compressobj(zdict=_REPORT_WORDS)
        fields = {
            "version": VERSION,
            "setup": self.setup and asdict(self.setup),
            "removed": self.removed,
            "messages": [_encode_message(message) for message in self.messages],
            "remaps": self.remaps,
            "focus": self.focus,
            "folded": self.folded and self.folded.encode(),
            "pins": self.pins,
            "files": {name: asdict(file) for name, file in self.files.items()},
            "labels": self.labels,
            "attachments": self.attachments,
            "carried": self.carried and vars(self.carried),
            "traces": self.traces,
            "widened": self.widened,
            "report": packer.compress(msgpack.packb(report)) + packer.flush(),
        }
        return bytes(msgpack.packb({name: value for name, value in fields.items() if value or value == 0}))

    @staticmethod
    def decode(payload: bytes) -> "Change":
        with validating():
            return Change._from(msgpack.unpackb(payload, strict_map_key=False))

    @staticmethod
    def _from(fields: dict[str, Any]) -> "Change":
        if (version := fields["version"]) not in range(1, VERSION + 1):
            raise StoreError(f"a session's log has format {version!r:.20}, newer than {VERSION}: upgrade evoke-dist")
        report = _report_of_format_1(fields) if version == 1 else _decode_report(fields["report"])
        return Change(
            setup=Setup(**fields["setup"]) if fields.get("setup") else None,
            removed=fields.get("removed", []),
            messages=[_decode_message(message) for message in fields.get("messages", ())],
            remaps=fields.get("remaps", {}),
            scores=report["scores"] and Scores(**report["scores"]),
            focus=fields.get("focus"),
            folded=FoldedHistory.decode(fields["folded"]) if fields.get("folded") else None,
            pins=fields.get("pins", {}),
            carried=Carried.decode(fields["carried"]) if fields.get("carried") else None,
            files={
                name: SourceFile(**file | {"names": tuple(file["names"])})
                for name, file in fields.get("files", {}).items()
            },
            traces={int(id): bytes(packed) for id, packed in fields.get("traces", {}).items()},
            widened={int(id): int(count) for id, count in fields.get("widened", {}).items()},
            trace=report["trace"],
            outcome=report["outcome"],
            labels={name: str(value) for name, value in fields.get("labels", {}).items()},
            attachments={name: it and (int(it[0]), bytes(it[1])) for name, it in fields.get("attachments", {}).items()},
        )


def _report_of_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its outcome quoted the recalled text, which may have been removed since. Only a retry would read it."""
    outcome = fields["outcome"]
    if outcome and "recalled" in outcome:
        return fields | {"outcome": outcome | {"recalled": []}}
    return fields


@contextmanager
def validating() -> Iterator[None]:
    """Turns any error that a malformed entry causes into DamagedError."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException, zlib.error) as error:
        raise DamagedError(
            f"an entry of a session's log is not valid ({type(error).__name__}: {error!s:.80})"
        ) from None


def _decode_report(packed: bytes) -> Any:
    unpacked = zlib.decompressobj(zdict=_REPORT_WORDS).decompress(packed, _LARGEST_REPORT_BYTES)
    return msgpack.unpackb(unpacked, strict_map_key=False)


def _encode_message(message: Message) -> dict[str, Any]:
    def encode(span: Summary) -> list[Any]:
        embedding = None if span.embedding is None else span.embedding.astype("<f2").tobytes()
        return [span.id, span.tokens.astype("<i4").tobytes(), None if span.framing else span.text, span.key, embedding]

    head = {name: getattr(message, name) for name in ("name", "mark", "time", "file")}
    head |= {"pinned": message.pinned or None, "priority": None if message.priority == 1 else message.priority}
    head |= {"generated_tokens": message.generated_tokens or None, "call_id": message.call_id}
    head |= {"is_unnamed_document": message.is_unnamed_document or None, "wide_blocks": message.wide_blocks or None}
    head |= {"is_instruction": message.is_instruction or None}
    head |= {"outline": astuple(message.outline) if message.outline != Outline() else None}
    head |= {part: [encode(span) for span in getattr(message, part)] or None for part in _PARTS}
    return {"id": message.id, "role": message.role} | {name: it for name, it in head.items() if it is not None}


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
