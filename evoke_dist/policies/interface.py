"""What a policy sees and what it decides. It does no I/O and owns no pages. docs/policies.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.documents.cutting import BLOCK_TOKENS

Scores = NDArray[np.float32]


@dataclass(frozen=True)
class Turn:
    """A turn in a session that has outgrown its budget. Sinks, system prompt and pinned text are already placed."""

    room_tokens: int  # what they and the question leave of the budget
    latest: Callable[[int], list[Summary]]  # the newest blocks that fit in so many tokens with their framing
    matches: Callable[[], Sequence[Match]]  # searches the summaries; the best first
    follows_up: bool = False  # whether the question leans on the turns before it


@dataclass(frozen=True)
class Plan:
    """What the question attends to. Recent and recalled text together must fit the turn's room."""

    recent_tokens: int
    recalled: list[list[Summary]] = field(default_factory=list)  # passages of neighbouring blocks, in their order
    refreshed: Collection[Summary] = ()  # recalled blocks to prefill again, in place of restoring them
    recalls_again: bool = False  # whether the reply may bring more blocks back as it goes
    sinks: bool = True  # without them, the model's own preamble goes; a system prompt that the user gave stays
    passed_over: Mapping[Summary, str] = field(default_factory=dict)  # why good matches were left out, for operators


@dataclass(frozen=True)
class Pressure:
    """What is known when something has to go."""

    turn: int
    needed: Sequence[Summary]  # the working set
    attention: Mapping[Summary, float]  # each block's share in this turn so far, where 1 is even for its length

    @cached_property
    def ids(self) -> tuple[set[int], set[int]]:
        """Of the working set's blocks, and of their messages."""
        blocks = [block for block in self.needed if not block.framing]
        return {block.id for block in blocks}, {block.message for block in blocks}


class Policy:
    """Chooses whole blocks. As it stands, it keeps the latest."""

    bounded: ClassVar[bool] = True  # if not, the budget is the model's window, and passing it is an error
    uses_matches: ClassVar[bool] = True  # if not, `plan` must not call `Turn.matches`, and no question is embedded
    uses_attention: ClassVar[bool] = True  # if not, the kernels do not measure the attention that each block gets
    follow_ups: bool = True  # whether a question such as "and when?" takes its subject from the turns before it

    def plan(self, turn: Turn) -> Plan:
        return Plan(recent_tokens=turn.room_tokens)

    def eviction_order(self, blocks: Sequence[Summary], pressure: Pressure) -> list[Summary]:
        """The same blocks, with the first to go first. Protected ones are never offered."""
        return sorted(blocks, key=lambda block: block.id)

    def worth(self, block: Summary, pressure: Pressure) -> dict[str, float]:
        """The named parts of the score by which it evicts, if it has one. `evoke inspect` shows them."""
        return {}


@dataclass(frozen=True)
class Folding:
    """How a token policy shares out its room."""

    cache_tokens: int  # the mean over layers
    chunk_tokens: int  # read between two evictions
    prompt_tokens: int = 0  # for a scoring prompt


@dataclass(frozen=True, eq=False)
class Episode:
    """What one cache is for. A question goes to the nearest centroid."""

    centroid: Scores = field(default_factory=lambda: np.zeros(0, np.float32))
    prompt: Sequence[Summary] = ()


class TokenPolicy(Policy, ABC):
    """Folds the history, chunk by chunk, into caches that keep their own tokens in each layer and KV head."""

    def folding(self, room_tokens: int) -> Folding:
        """What the cache leaves of the room serves the latest, unfolded text, the question and the reply."""
        chunk_tokens = min(max(room_tokens // 8, BLOCK_TOKENS), 512)
        return Folding(room_tokens - 2 * chunk_tokens, chunk_tokens)

    def layer_shares(self, similarity: Callable[[], Scores]) -> Scores | None:
        """Each layer's share of the cache, or None for even ones.

        `similarity` gives each layer's mean cosine between its keys under full attention and with little context.
        """
        return None

    def episodes(self, blocks: Sequence[Summary], centroids: Sequence[Scores], prompt_tokens: int) -> list[Episode]:
        """One for each cache, in the order of the earlier `centroids` if there are any."""
        return [Episode()]

    @abstractmethod
    def score(self, earlier: Scores, attention: Scores) -> Scores:
        """One layer's new scores, [kv_heads, tokens], from its earlier ones (0 for the chunk's tokens).

        `attention` is the highest that each token got from the episode's prompt or, with no prompt, the sum of what
        it got from the chunk.
        """

    def keep(self, scores: Scores, count: int) -> NDArray[np.intp]:
        """[kv_heads, count]: the tokens that stay."""
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]


def check_range(policy: object, name: str, least: float, most: float = float("inf")) -> None:
    if not least <= (value := getattr(policy, name)) <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value!r}")
