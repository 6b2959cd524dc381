"""What a policy sees and what it decides. It does no I/O and owns no pages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from evoke_dist.blocks.summary import Match, Summary


@dataclass(frozen=True)
class Turn:
    """A turn in a session that has outgrown its budget. Sinks, system prompt and pinned text are already placed."""

    room_tokens: int  # what they and the question leave of the budget
    latest: Callable[[int], list[Summary]]  # the newest blocks that fit in so many tokens with their framing
    matches: Callable[[], Sequence[Match]]  # searches the summaries; the best first


@dataclass(frozen=True)
class Plan:
    """What the question attends to. The two parts together must fit the turn's room."""

    recent_tokens: int
    recalled: list[list[Summary]] = field(default_factory=list)  # passages of neighbouring blocks, the best last


@dataclass(frozen=True)
class Pressure:
    """What is known when something has to go."""

    turn: int
    needed: Sequence[Summary]  # the working set
    attention: Mapping[Summary, float]  # each block's share in this turn so far, where 1 is even for its length


class Policy(Protocol):
    def plan(self, turn: Turn) -> Plan: ...

    def eviction_order(self, blocks: Sequence[Summary], pressure: Pressure) -> list[Summary]:
        """The same blocks, with the first to go first. Protected ones are never offered."""
