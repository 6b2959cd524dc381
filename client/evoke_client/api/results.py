"""The results and events that an engine returns."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

Tier = Literal["hot", "warm", "cold", "recomputed"]


@dataclass(frozen=True)
class Recalled:
    """A block chosen for a question, its place in its source, and where its KV came from."""

    name: str | None
    text: str
    tier: Tier
    section: str | None = None  # the headings or definitions that enclose it, the outermost first
    page: int | None = None  # pages and lines count from 1, and are None where the format has none
    first_line: int | None = None
    last_line: int | None = None
    is_header: bool = False  # a heading, a table's first row or a signature, shown for the blocks under it
    is_filler: bool = False  # it is no strong match, and was shown because there was room


@dataclass(frozen=True)
class Stats:
    context_tokens: int
    prefilled_tokens: int
    restored_tokens: int
    prefetched_tokens: int
    recomputed_tokens: int
    generated_tokens: int
    peak_hot_tokens: int
    first_token_seconds: float
    restore_seconds: float
    prefill_seconds: float
    decode_seconds: float
    context_share: float = 0.0  # of the session's earlier text, the share that the reply saw
    named_share: float = 1.0  # of the sources or parts that the question names, the share that the reply saw


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before any temperature, penalty, bias or grammar."""

    id: int
    text: str
    utf8: list[int]  # a token may be only a part of a character
    logprob: float | None  # None for a prompt's first token
    top: list["Logprob"] = field(default_factory=list)  # the likeliest tokens at its position

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Logprob":
        return replace(Logprob(**fields), top=[Logprob(**each) for each in fields["top"]])


@dataclass(frozen=True)
class Reply:
    text: str
    stats: Stats
    recalled: list[Recalled]
    finish_reason: Literal["stop", "length"]
    stop_string: str | None = None  # the one that ended it
    logprobs: list[Logprob] | None = None
    prompt: str | None = None  # with `echo`: all the text that the model attended to, in order
    prompt_logprobs: list[Logprob] | None = None  # of a raw prompt, with `echo`
    others: list["Reply"] | None = None  # with `n`, the replies that were not remembered

    def as_result(self, question: str) -> dict[str, Any]:
        """The flat object that `--json` and jobs give."""
        fields = {name: value for name, value in asdict(self).items() if value is not None and name != "stop_string"}
        return {"question": question, "answer": fields.pop("text"), **fields.pop("stats"), **fields}

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Reply":
        """The reverse of `dataclasses.asdict`, for a reply in a session's log."""
        recalled, logprobs = [Recalled(**block) for block in fields["recalled"]], fields.get("logprobs")
        ending = fields["finish_reason"], fields.get("stop_string"), logprobs and list(map(Logprob.from_dict, logprobs))
        return Reply(fields["text"], Stats(**fields["stats"]), recalled, *ending)


@dataclass(frozen=True)
class Added:
    """`prefilled_tokens` is less than `tokens` where the store already had the KV."""

    tokens: int
    prefilled_tokens: int
    context_tokens: int


@dataclass(frozen=True)
class Progress:
    """The progress of a long step. `total` is 0 where it is not known."""

    step: str
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Token:
    index: int
    id: int
    text: str
    logprob: float
    special: bool
    details: Logprob | None = None  # if the question asks for `logprobs`


@dataclass(frozen=True)
class PromptSize:
    """Comes before the first piece of a reply that ends as a `CountedReply`."""

    prompt_tokens: int


@dataclass(frozen=True)
class Matched:
    """The history may continue the session that was guessed for it."""


# What a request emits while it runs. A str is a piece of a reply.
Event = str | Progress | Token | PromptSize | Matched


@dataclass(frozen=True)
class CountedReply:
    """A reply, with the token count of the whole prompt or history before it."""

    reply: Reply
    prompt_tokens: int
    message_id: int | None = None  # of the reply in its session, if it was remembered
    session: str | None = None  # a raw prompt has none
    echo: str | None = None  # a raw prompt's own text, if it was asked for

    @property
    def cached_tokens(self) -> int:
        return max(self.prompt_tokens - self.reply.stats.prefilled_tokens, 0)

    @property
    def text(self) -> str:
        return self.reply.text


@dataclass(frozen=True)
class Attachment:
    """Data that a caller has stored with a reply."""

    data: bytes
    turn: int | None  # the reply's index among the session's turns; None if it has been removed
    is_last: bool


@dataclass(frozen=True)
class SessionInfo:
    name: str
    budget: int
    policy: str
    codec: str
    context_tokens: int
    hot_tokens: int
    peak_hot_tokens: int
    turns: int
    engine: str  # the name of the engine that has it open
    sources: list[str]
    notice: str | None


@dataclass(frozen=True)
class EngineInfo:
    name: str  # its host, a colon, and its process id
    model: str
    device: str
    dtype: str
    kernels: str
    moved_bytes: dict[str, int]  # between the engine and the stores, by transport
    prefilled_tokens: int
    window_tokens: int
    kv_bytes_per_token: int
    hot_capacity_tokens: int
    hot_tokens: int
    leases: int
    resident_bytes: int
    queued_requests: int = 0  # that wait for their session, or for room in the hot tier
    counters: dict[str, float] = field(default_factory=dict)  # see Counters
    sampling_defaults: dict[str, float] = field(default_factory=dict)  # the model's, with `model_sampling`
    warnings: list[str] = field(default_factory=list)  # about each fast path that failed its check at the start


@dataclass(frozen=True)
class SessionSnapshot:
    """The part of a session's state that is not in its log."""

    engine: str  # empty if the session is not open on that engine
    hot_keys: frozenset[bytes]
    hot_tokens: int
    budget: int
    trace: dict[str, Any] | None  # of its last turn on that engine


@dataclass(frozen=True)
class TierUse:
    blocks: int
    used_bytes: int
    limit_bytes: int


@dataclass(frozen=True)
class StoreInfo:
    store_id: str
    address: str
    warm: TierUse
    cold: TierUse
    logs: TierUse
    damaged_blocks: int


@dataclass(frozen=True)
class ServiceInfo:
    engines: list[EngineInfo]
    stores: list[StoreInfo]
    absent_stores: list[str]  # stores that may hold logs, and are not running
    whole: bool  # whether every block and log has all its replicas, on the right stores
    errors: list[str]  # of the engines and stores that could not start
    inspection_address: str | None = None  # where `evoke inspect` reaches it, if it was given one
    http_urls: list[str] = field(default_factory=list)  # of the HTTP replicas that are serving
    new_name_suffix: str = ""  # while many stores are absent, a new session starts only if its name ends in this
