"""The arguments of requests. Each validates itself, so that bad input fails in the caller's own process."""

import hashlib
import math
import re
from dataclasses import dataclass

from evoke_dist.api import limits
from evoke_dist.errors import InputError, TooLargeError

CODECS = {"raw": 0, "int8": 8, "int4": 4}  # bits for each number; 0 is the engine's own dtype
SCOPES = ("recall", "all")
ROLES = ("user", "assistant")
DEFAULT_TENANT = "default"

Identity = tuple[str, str]  # a tenant, and a session's name


@dataclass(frozen=True)
class SessionOptions:
    """A field that is None keeps its value in an existing session, and gets the default in a new one."""

    name: str
    budget: int | None = None
    policy: str | None = None
    codec: str | None = None
    system: str | None = None
    tenant: str = DEFAULT_TENANT

    def __post_init__(self) -> None:
        check_name(self.name, "the session's name")
        check_tenant(self.tenant)
        if self.budget is not None:
            _check_count(self.budget, "budget")
        if self.codec is not None and self.codec not in CODECS:
            raise InputError(f"unknown codec {self.codec!r}: choose from {', '.join(CODECS)}")
        if self.system is not None:
            check_text(self.system, "the system prompt")


@dataclass(frozen=True)
class SourceFile:
    """Where a source was read from. The field names are part of the stored format."""

    digest: str  # see text_digest
    path: bytes | None = None  # absolute, with links unresolved; None for a source that is not tracked to a file
    folder: bytes | None = None  # the folder that was read, if the file was found in one
    names: tuple[str, ...] = ()  # the paths that it was typed as, which select the source too


@dataclass(frozen=True)
class Addition:
    text: str
    name: str | None = None
    pinned: bool = False
    priority: float = 1.0
    role: str | None = None  # None is a document; a role is a turn of the conversation
    file: SourceFile | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name, "the source's name")
        check_text(self.text, repr(self.name) if self.name else "the text")
        _check_number(self.priority, "priority", "above 0", self.priority != 0)
        if self.role is not None and self.role not in ROLES:
            raise InputError(f"unknown role {self.role!r}: choose from {', '.join(ROLES)}")


@dataclass(frozen=True)
class Question:
    text: str
    max_tokens: int = 256
    remember: bool = True
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    scope: str = "recall"
    sources: tuple[str, ...] | None = None
    tells_tokens: bool = False  # also emit a `Token` for each; stored jobs fix this name

    def __post_init__(self) -> None:
        check_text(self.text, "the question")
        _check_count(self.max_tokens, "max_tokens")
        _check_number(self.temperature, "temperature", "of 0 or more")
        _check_number(self.top_p, "top_p", "above 0 and at most 1", self.top_p != 0, most=1)
        if self.seed is not None and not isinstance(self.seed, int):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InputError(f"each stop string must be text that is not empty, not {self.stop!r}")
        if len(self.stop) > limits.STOP_STRINGS:
            raise TooLargeError(f"there are more stop strings than the limit of {limits.STOP_STRINGS}")
        for stop in self.stop:
            limits.check_bytes("a stop string", len(stop), limits.NAME_BYTES)
        if self.scope not in SCOPES:
            raise InputError(f"unknown scope {self.scope!r}: choose from {', '.join(SCOPES)}")
        if self.sources is not None and not (self.sources and all(isinstance(name, str) for name in self.sources)):
            raise InputError(f"sources must name at least one source, not {self.sources!r}")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class ChatMessage:
    """One message of a history that a client keeps."""

    role: str  # user, assistant or tool
    text: str
    pinned: bool = False
    priority: float = 1.0
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool's message answers


@dataclass(frozen=True)
class History:
    """A whole conversation, whose last message is to be answered."""

    messages: tuple[ChatMessage, ...]
    system: str | None = None
    tools: str | None = None  # JSON
    parent: str | None = None  # a new session copies the messages that it shares with this one
    anchored: bool = True  # if False, the history may begin anywhere in the session, or after its end
    user: str | None = None  # the client's name for its end user, which operators see


def text_digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()[:32]


def check_tenant(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
        raise InputError(
            f"a tenant's name has up to 64 letters, digits, dots, dashes and underscores, not {name!r:.80}"
        )


def check_name(name: str, what: str) -> None:
    check_text(name, what, limits.NAME_BYTES)


def check_text(text: str, what: str, limit_bytes: int = limits.TEXT_BYTES) -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a str, not {type(text).__name__}")
    if not text or text.isspace():
        raise InputError(f"{what} is empty")
    try:
        limits.check_bytes(what, len(text[: limit_bytes + 1].encode()), limit_bytes)
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode at character {error.start}") from None


def _check_count(value: int, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")


def _check_number(value: float, name: str, wanted: str, allowed: bool = True, most: float = math.inf) -> None:
    if not (isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= most and allowed):
        raise InputError(f"{name} must be a number {wanted}, not {value!r}")
