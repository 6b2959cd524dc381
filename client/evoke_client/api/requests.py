"""The arguments of requests. Each validates itself, so that bad input fails in the caller's own process."""

import dataclasses
import hashlib
import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evoke_client.api import limits
from evoke_client.errors import InputError, TooLargeError

CODECS = {"raw": 0, "int8": 8, "int4": 4}  # bits for each number; 0 is the engine's own dtype
QUANTIZATIONS = {"int8": 8, "int4": 4}  # bits for each weight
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
    ttl_seconds: int | None = None  # 0 is for ever

    def __post_init__(self) -> None:
        check_name(self.name, "the session's name")
        check_tenant(self.tenant)
        if self.budget is not None:
            check_count(self.budget, "budget")
        check_codec(self.codec)
        if self.policy is not None:
            check_name(self.policy, "the policy")
        if self.system is not None:
            check_text(self.system, "the system prompt")
        if self.ttl_seconds is not None:
            check_count(self.ttl_seconds, "ttl_seconds", 0, 10**10)

    @property
    def identity(self) -> Identity:
        return self.tenant, self.name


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
        limits.check_bytes("the record of the source's file", len(repr(self.file)), limits.SOURCE_FILE_BYTES)


@dataclass(frozen=True)
class SamplingOption:
    """A field of `Question` that is a plain number or switch. HTTP, job files and the commands all offer these."""

    kind: type[int] | type[float] | type[bool]
    default: float | None
    help: str
    least: float = -math.inf
    most: float = math.inf

    def check(self, name: str, value: Any) -> None:
        if self.kind is float:
            wanted = f"of {self.least} or more" if self.most == math.inf else f"from {self.least} to {self.most}"
            _check_number(value, name, wanted, least=self.least, most=self.most)
        elif self.kind is int and not (value is None and self.default is None):
            check_count(value, name, self.least, self.most)


def _sampling(*declared: Any, **bounds: Any) -> Any:
    option = SamplingOption(*declared, **bounds)
    return dataclasses.field(default=option.default, metadata={"option": option})


@dataclass(frozen=True)
class Question:
    text: str
    max_tokens: int = 256
    remember: bool = True
    temperature: float = _sampling(float, 0.0, "The sampling temperature; 0 is greedy.", least=0)
    top_p: float = _sampling(float, 1.0, "Keep the likeliest tokens that add up to this.", least=0, most=1)
    seed: int | None = _sampling(int, None, "Makes sampling repeatable.")
    stop: tuple[str, ...] = ()
    ignore_eos: bool = _sampling(bool, False, "Go on after the model has ended its reply.")
    scope: str = "recall"
    sources: tuple[str, ...] | None = None
    tells_tokens: bool = False  # also emit a `Token` for each; stored jobs fix this name
    top_k: int = _sampling(int, 0, "Keep this many of the likeliest tokens; 0 or -1 keeps all.", least=-1)
    min_p: float = _sampling(float, 0.0, "Drop tokens below this share of the likeliest.", least=0, most=1)
    typical_p: float = _sampling(float, 1.0, "Keep the most typical tokens that add up to this.", least=0, most=1)
    repetition_penalty: float = _sampling(float, 1.0, "On the tokens in view and in the reply.", least=0.01, most=100)
    presence_penalty: float = _sampling(float, 0.0, "On each token that the reply has.", least=-2, most=2)
    frequency_penalty: float = _sampling(float, 0.0, "On each use of a token in the reply.", least=-2, most=2)
    logit_bias: tuple[tuple[int, float], ...] = ()  # token ids and their biases
    min_tokens: int = _sampling(int, 0, "No reply ends before this length.", least=0)
    logprobs: int | None = None  # how many alternatives each token's log-probability comes with
    schema: str | None = None  # a JSON schema, as JSON
    regex: str | None = None
    reply_start: str = ""  # text that the reply continues
    echo: bool = False  # return the prompt with the reply

    def __post_init__(self) -> None:
        check_text(self.text, "the question")
        check_count(self.max_tokens, "max_tokens")
        self._check_sampling()
        self._check_format()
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

    def variant(self, index: int) -> "Question":
        """The question for another of `n` replies."""
        return dataclasses.replace(self, seed=self.seed + index) if index and self.seed is not None else self

    def _check_sampling(self) -> None:
        for name, option in SAMPLING.items():
            option.check(name, getattr(self, name))
        check_count(self.min_tokens, "min_tokens", 0, self.max_tokens)
        if self.logprobs is not None:
            check_count(self.logprobs, "logprobs", 0, limits.TOP_LOGPROBS)
        for token, bias in self.logit_bias:
            check_count(token, "a token id in logit_bias", least=0)
            _check_number(bias, "a bias in logit_bias", "from -100 to 100", least=-100, most=100)

    def _check_format(self) -> None:
        for text, what in ((self.schema, "the schema"), (self.regex, "the regex")):
            if text is not None:
                check_text(text, what, limits.GRAMMAR_BYTES)
        if self.reply_start != "":
            check_text(self.reply_start, "the start of the reply")
        if (self.schema is not None) + (self.regex is not None) + bool(self.reply_start) > 1:
            raise InputError("give only one of a schema, a regex and the start of the reply")


SAMPLING: dict[str, SamplingOption] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Question) if field.metadata
}


def make_question(text: str, max_tokens: int, remember: bool, options: Mapping[str, Any]) -> Question:
    """Takes the options as callers write them: a lone string for a list, a dict of biases, a schema in any form."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if isinstance(getattr(Question, name, None), bool):
            given[name] = bool(value)
    for name in given.keys() & {"stop", "sources"}:
        given[name] = (given[name],) if isinstance(given[name], str) else tuple(given[name])
    if "schema" in given:
        given["schema"] = schema_text(given["schema"])
    biases = given.get("logit_bias") or {}
    try:
        given["logit_bias"] = tuple((int(token), bias) for token, bias in biases.items())
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"logit_bias must map token ids to numbers, not {biases!r:.80}") from None
    given.setdefault("seed", secrets.randbits(63))  # chosen here, so that a retry samples the same reply
    return Question(text, max_tokens, bool(remember), **given)


@dataclass(frozen=True)
class RawPrompt:
    """What a raw prompt has beside its `Question`."""

    token_ids: tuple[int, ...] | None = None  # these take the place of the question's text
    echo: bool = False  # return the prompt's text, and its log-probabilities if the question asks for any

    def __post_init__(self) -> None:
        if self.token_ids is not None:
            if len(self.token_ids) > limits.JSON_VALUES:
                raise TooLargeError(f"the prompt has more token ids than the limit of {limits.JSON_VALUES:,}")
            if set(map(type, self.token_ids)) != {int}:
                raise InputError(f"a prompt must be text, or one or more token ids, not {self.token_ids!r:.80}")

    def route(self, text: str) -> str:
        """It stands for a session's name, so that prompts that begin alike go to the same engine."""
        return f"prompt {text_digest(ascii(self.token_ids[:64] if self.token_ids else text[:256]))}"


Prompts = str | Sequence[int] | Sequence[str] | Sequence[Sequence[int]]


def split_prompts(given: Prompts) -> tuple[list[tuple[str, tuple[int, ...] | None]], bool]:
    """Returns each raw prompt's text and token ids, and whether they were given as a batch."""
    if not isinstance(given, Sequence) or (not given and not isinstance(given, str)):
        raise InputError(f"a prompt must be text, token ids, or a list of either, not {given!r:.80}")
    is_batch = not isinstance(given, str) and all(isinstance(each, Sequence) for each in given)
    prompts: Sequence[Any] = given if is_batch else [given]
    return [(each, None) if isinstance(each, str) else ("(token ids)", tuple(each)) for each in prompts], is_batch


def check_prompts(count: int) -> None:
    if count > limits.PROMPTS:
        raise TooLargeError(f"the prompts, times n, are more than the limit of {limits.PROMPTS:,}")


def schema_text(schema: object) -> str:
    """A JSON schema as `Question` holds it. It takes a dict, JSON text, or a pydantic model class."""
    if describe := getattr(schema, "model_json_schema", None):
        schema = describe()
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        limits.check_json("the schema", text.encode(errors="replace"))
        if isinstance(json.loads(text), dict):
            return text
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    raise InputError(f"the schema must be a JSON object, not {text:.80}")


def text_digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()[:32]


def check_codec(codec: str | None) -> None:
    if codec is not None and codec not in CODECS:
        raise InputError(f"unknown codec {codec!r}: choose from {', '.join(CODECS)}")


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


def check_count(value: int, name: str, least: float = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        wanted = f" of at least {least}" if most == math.inf else f" from {least} to {most}"
        raise InputError(f"{name} must be a whole number{'' if least == -math.inf else wanted}, not {value!r}")


def _check_number(
    value: float, name: str, wanted: str, allowed: bool = True, least: float = 0, most: float = math.inf
) -> None:
    if not (isinstance(value, int | float) and math.isfinite(value) and least <= value <= most and allowed):
        raise InputError(f"{name} must be a number {wanted}, not {value!r}")
