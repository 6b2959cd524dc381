"""What a request can wait for.

A request is a coroutine that the scheduler drives; asyncio is not involved. `await need` hands the need to the
scheduler and suspends the request, which is resumed with the result. A cancelled request gets an exception there.
"""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from evoke_client.api.results import Event
from evoke_dist.blocks.keys import Tokens
from evoke_dist.engine.scheduler.page_pool import Account, Lease, PageIds, Slots

T = TypeVar("T")

_INLINE_CHARACTERS = 4096
_TEXTS_PER_BATCH = 8


class Need(Generic[T]):
    def __await__(self) -> Generator[Any, Any, T]:
        result: T = yield self
        return result


@dataclass(frozen=True)
class LockSession(Need[None]):
    """Exclusive use of a session until the request ends. Requests get it in order of arrival."""

    session: Hashable
    timeout_seconds: float


@dataclass(frozen=True)
class Reserve(Need[Lease]):
    """Room in the hot tier, in order of arrival. The request must close the lease."""

    account: Account
    tokens: int
    timeout_seconds: float
    first_tokens: int | None = None  # the lease begins with only these, and may ask for the rest later
    extends: Lease | None = None  # the lease that asks for the rest


@dataclass(frozen=True)
class Emit(Need[None]):
    """Sends an event to the caller. The request continues at once."""

    event: Event


@dataclass(frozen=True)
class Wait(Need[bool]):
    """Waits for a future that another thread completes. The result is False if the timeout came first."""

    future: Future[Any]
    timeout_seconds: float


class Lane(Enum):
    """A bounded pool of worker threads. Each kind of work has its own, so that a slow kind delays no other."""

    MODEL = auto()  # the executor's steps
    STORE = auto()  # calls that wait for the network or a disk
    CPU = auto()  # milliseconds of work: a search, or copying blocks
    BULK = auto()  # work that grows with a document's length
    GRAMMAR = auto()  # compiling and following the grammars that are costly, at a low priority


@dataclass(frozen=True)
class Offload(Need[T]):
    """Runs a blocking function on a worker thread.

    If the request is cancelled after the function has started, it waits for the function to return. Set `abandonable`
    if the function can safely go on after the request has ended.
    """

    lane: Lane
    function: Callable[[], T]
    abandonable: bool = False


class Mass(Enum):
    """How a pass reports the attention that its new tokens gave to each slot."""

    TOTAL = auto()  # summed over layers and heads
    SUMS = auto()  # summed within each layer and KV head
    PEAKS = auto()  # the maximum within each layer and KV head


@dataclass(frozen=True)
class Compacted:
    """Replaces slots [start, end) of a working set with a token policy's cache, which differs by layer and head."""

    start: int
    end: int
    tables: Sequence[PageIds]  # for each layer, [kv_heads, its tokens]


@dataclass(frozen=True)
class SamplingParams:
    """How to sample one token. The request draws the random number, so the token does not depend on the batch."""

    temperature: float = 0.0
    top_p: float = 1.0
    uniform: float = 0.0  # in [0, 1)
    wants_logprob: bool = False
    top_logprobs: int = 0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    # These change the logits before sampling, in this order. Log-probabilities are those of the unchanged logits.
    repetition_penalty: float = 1.0
    repeated: Tokens | None = None  # the distinct tokens that it applies to
    bias: Mapping[int, float] | None = None  # by token
    allowed: bytes | None = None  # a bit for each token, the lowest first


Ranked = Sequence[tuple[int, float]]  # tokens and their log-probabilities, the likeliest first


@dataclass(frozen=True)
class Scoring:
    """Asks a pass for the log-probabilities of the tokens that follow each of its own."""

    following: Tokens  # one fewer than the pass has, if the prompt ends with it
    top_logprobs: int


@dataclass(frozen=True)
class PassOutput:
    token: int | None = None
    logprob: float | None = None
    mass: Sequence[NDArray[np.float32]] = ()  # for each layer [kv_heads, its slots]; for TOTAL, one [slots]
    top: Ranked = ()
    scores: Sequence[tuple[float, Ranked]] = ()  # for each token of `Scoring.following`
    draft: Sequence["PassOutput"] = ()  # for the first passes of `ForwardPass.draft`; a full step runs fewer


@dataclass(frozen=True)
class Carry:
    """The states of a model's recurrent layers along some tokens. A pass shares them with its parts and draft."""

    states: dict[int, Any]  # by how many of the tokens have run. A pass adds those at its stops, and at its end
    start: int = 0  # how many have run before this pass
    stops: tuple[int, ...] = ()  # the states that the request needs, besides the last
    writes: NDArray[np.bool_] | None = None  # for each token: False if its KV exists, and only the state needs it


@dataclass(frozen=True)
class ForwardPass(Need[PassOutput]):
    """Computes the KV of new tokens in a working set. With `sampling`, it also samples the next token."""

    tokens: Tokens
    positions: Slots  # each token's index in `slots`; ascending, and after any compacted part
    slots: Slots  # of the whole working set, in order
    sampling: SamplingParams | None = None
    mass: Mass | None = None
    compacted: Compacted | None = None
    scoring: Scoring | None = None
    draft: Sequence["ForwardPass"] = ()  # decodes of guessed tokens, each after the last, to run in the same batch
    context: Hashable = field(default_factory=object)  # passes share one while their working set is only appended to
    carry: Carry | None = None  # if the model has recurrent layers

    def part(self, start: int, end: int) -> "ForwardPass":
        """The pass for tokens [start, end). Only the last part samples."""
        if (start, end) == (0, len(self.tokens)):
            return self
        return replace(
            self,
            tokens=self.tokens[start:end],
            positions=self.positions[start:end],
            slots=self.slots[: self.positions[end - 1] + 1],
            sampling=self.sampling if end == len(self.tokens) else None,
            carry=self.carry and replace(self.carry, start=self.carry.start + start),
        )


@dataclass(frozen=True)
class Embed(Need[NDArray[np.float16]]):
    """Embeds a few texts as one batch, between forward passes. The result is [texts, width]."""

    texts: list[str]
    is_query: bool = False


@dataclass(frozen=True)
class Rerank(Need[NDArray[np.float32] | None]):
    """Scores passages against a question, between forward passes. The result is None if there is no reranker."""

    question: str
    texts: list[str]


ModelWork = ForwardPass | Embed | Rerank
DEFERRED = object()  # a step's result for work that must be put into the next step again


async def embed(texts: Sequence[str], is_query: bool = False) -> NDArray[np.float16]:
    """Embeds one or more texts. Texts of similar length share a batch, to keep padding low."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    batches = [order[start : start + _TEXTS_PER_BATCH] for start in range(0, len(order), _TEXTS_PER_BATCH)]
    embedded = [await Embed([texts[index] for index in batch], is_query) for batch in batches]
    return np.concatenate(embedded)[np.argsort(order)]


async def process_text(characters: int, function: Callable[[], T]) -> T:
    """Runs a function whose cost grows with a text: at once for a short text, or else on a worker."""
    return function() if characters <= _INLINE_CHARACTERS else await Offload(Lane.BULK, function, abandonable=True)
