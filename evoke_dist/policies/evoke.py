"""The default policy: a little recent text, the few blocks that match the turn, and eviction by expected use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evoke_dist.blocks.summary import Match, Summary, neighbouring
from evoke_dist.policies.interface import Plan, Policy, Pressure, Turn, check_range

_PLACEMENTS = ("best_last", "best_first", "time")


@dataclass(frozen=True)
class EvokePolicy(Policy):
    recent_share: float = 0.25  # of the room
    weakest_match: float = 0.6  # of the best match's score: weak matches mislead a model more than they help it
    placement: str = "best_last"
    refresh_blocks: int = 0  # how many of the best matches are prefilled again, in place of being restored
    recall_again: bool = True
    follow_ups: bool = True

    attention_weight: float = 1.0
    recency_weight: float = 1.0
    frequency_weight: float = 0.5
    link_weight: float = 0.5
    expectation_weight: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                check_range(self, name, 0, 1 if name in ("recent_share", "weakest_match") else math.inf)
        if self.placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {', '.join(_PLACEMENTS)}, not {self.placement!r}")

    def plan(self, turn: Turn) -> Plan:
        found = turn.matches()
        matches = [match for match in found if not _looks_alike(match, found[0])]
        best_tokens = len(matches[0].block) if matches else 0
        recent_tokens = max(0, min(int(turn.room_tokens * self.recent_share), turn.room_tokens - best_tokens))
        if not turn.follows_up and _stands_alone(found, turn.latest(recent_tokens)):
            recent_tokens = 0
        room = turn.room_tokens - recent_tokens
        chosen: list[Match] = []
        for match in matches:
            if (chosen and match.score < self.weakest_match * chosen[0].score) or len(match.block) > room:
                break
            chosen.append(match)
            room -= len(match.block)
        refreshed = {match.block for match in chosen[: self.refresh_blocks]}
        return Plan(recent_tokens, _passages(chosen, self.placement), refreshed, self.recall_again)

    def eviction_order(self, blocks: Sequence[Summary], pressure: Pressure) -> list[Summary]:
        needed = {block.id for block in pressure.needed if not block.framing}
        sources = {block.message for block in pressure.needed if not block.framing}

        def worth(block: Summary) -> float:
            usage = block.usage
            attention = pressure.attention.get(block, usage.attention)
            links = (
                bool(needed & {block.id - 1, block.id + 1}) + (block.message in sources) + bool(needed & {*usage.links})
            )
            return block.priority * (
                self.attention_weight * _saturated(attention)
                + self.recency_weight * math.exp2((usage.last_turn - pressure.turn) / 4)
                + self.frequency_weight * _saturated(usage.uses)
                + self.link_weight * links / 3
                + self.expectation_weight * _saturated(usage.expectation(pressure.turn))
            )

        return sorted(blocks, key=lambda block: (worth(block), block.id))


def _looks_alike(match: Match, best: Match) -> bool:
    """When one block holds most of a question's words, another that lacks the rarest is about something else."""
    return best.coverage >= 0.7 and match.coverage < 0.85 * best.coverage and best.terms[0] not in match.terms


def _stands_alone(matches: Sequence[Match], recent: Sequence[Summary]) -> bool:
    """Whether one block holds the question's words and the recent text none of them. It could then only distract."""
    decisive = bool(matches) and matches[0].coverage >= 0.85 and len(matches[0].terms) >= 3
    return decisive and not any(match.terms and match.block in recent for match in matches)


def _passages(matches: list[Match], placement: str) -> list[list[Summary]]:
    """Joins neighbours in reading order. The last passage is next to the question."""
    scores = {match.block: match.score for match in matches}
    passages = neighbouring(sorted(scores, key=lambda block: block.id))
    if placement != "time":
        passages.sort(key=lambda passage: max(scores[block] for block in passage), reverse=placement == "best_first")
    return passages


def _saturated(value: float) -> float:
    return value / (1 + value)
