"""The policy interface. A policy does no I/O and owns no pages. docs/policies.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.context.plan import Plan
from evoke_dist.documents.cutting import BLOCK_TOKENS

Scores = NDArray[np.float32]


@dataclass(frozen=True)
class Turn:
    """A policy's input for a session that exceeds its budget. Sinks, system prompt and pinned text are always kept."""

    room_tokens: int  # the budget minus those and the question
    latest: Callable[[int], list[Summary]]  # the newest blocks that fit in a number of tokens, framing included
    matches: Callable[[], Sequence[Match]]  # searches the session's blocks; best match first
    follows_up: bool = False  # whether the last exchange was searched for too
    is_step: bool = False  # whether the message is a tool's result


@dataclass(frozen=True)
class Pressure:
    """What a policy knows when blocks must be evicted."""

    turn: int
    needed: Sequence[Summary]  # the working set
    attention: Mapping[Summary, float]  # each block's attention in this turn so far; 1 is uniform attention

    @cached_property
    def ids(self) -> tuple[set[int], set[int]]:
        """The ids of the working set's blocks, and the ids of their messages."""
        blocks = [block for block in self.needed if not block.framing]
        return {block.id for block in blocks}, {block.message for block in blocks}


class Policy:
    """A policy that selects whole blocks. This base class keeps the most recent ones."""

    bounded: ClassVar[bool] = True  # if False, the budget is the context window, and exceeding it is an error
    uses_matches: ClassVar[bool] = True  # if False, `plan` must not call `Turn.matches`, and no question is embedded
    uses_attention: ClassVar[bool] = True  # if False, the kernels do not measure the attention that each block gets
    follow_ups: bool = True  # whether the last exchange is a second, weaker query, which gives "and when?" its subject
    sweeps_lists: bool = False  # whether a request for a list that no search can complete gets scope "all"

    def plan(self, turn: Turn) -> Plan:
        return Plan(recent_tokens=turn.room_tokens)

    def eviction_order(self, blocks: Sequence[Summary], pressure: Pressure) -> list[Summary]:
        """Sorts the blocks so that the first is evicted first. Protected blocks are never passed in."""
        return sorted(blocks, key=lambda block: block.id)

    def worth(self, block: Summary, pressure: Pressure) -> dict[str, float]:
        """The named components of the block's eviction score, if the policy has one. `evoke inspect` shows them."""
        return {}


@dataclass(frozen=True)
class Folding:
    """How a token policy divides its budget. To "fold" a chunk is to prefill it, then evict down to the cache size."""

    cache_tokens: int  # the mean over layers
    chunk_tokens: int  # tokens prefilled between two evictions
    prompt_tokens: int = 0  # reserved for a scoring prompt


@dataclass(frozen=True, eq=False)
class Episode:
    """The topic of one compressed cache. A question uses the cache whose centroid is nearest to it."""

    centroid: Scores = field(default_factory=lambda: np.zeros(0, np.float32))
    prompt: Sequence[Summary] = ()


class TokenPolicy(Policy, ABC):
    """A policy that compresses the history chunk by chunk. Each layer and KV head keeps its own subset of tokens."""

    def folding(self, room_tokens: int) -> Folding:
        """Divides the budget. The part outside the cache holds uncompressed text, the question and the reply."""
        chunk_tokens = min(max(room_tokens // 8, BLOCK_TOKENS), 512)
        return Folding(room_tokens - 2 * chunk_tokens, chunk_tokens)

    def layer_shares(self, similarity: Callable[[], Scores]) -> Scores | None:
        """Returns each layer's share of the cache, or None for equal shares.

        `similarity()` returns, per layer, the mean cosine between keys computed with full and with short context.
        """
        return None

    def episodes(self, blocks: Sequence[Summary], centroids: Sequence[Scores], prompt_tokens: int) -> list[Episode]:
        """Returns one episode per cache, in the same order as the previous `centroids` if there are any."""
        return [Episode()]

    @abstractmethod
    def score(self, earlier: Scores, attention: Scores) -> Scores:
        """Returns one layer's new token scores, [kv_heads, tokens]. `earlier` is 0 for the new chunk's tokens.

        `attention` is the highest weight that each token received from the episode's prompt. Without a prompt, it is
        the sum of the weights that the token received from the chunk.
        """

    def keep(self, scores: Scores, count: int) -> NDArray[np.intp]:
        """Returns the indices of the tokens to keep, [kv_heads, count]."""
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]


def check_range(policy: object, name: str, least: float, most: float = float("inf")) -> None:
    if not least <= (value := getattr(policy, name)) <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value!r}")
