"""The default policy: a little recent text, the few blocks that match the turn, and eviction by expected use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evoke_dist.blocks.summary import Match, Summary, neighbouring
from evoke_dist.policies.interface import Plan, Pressure, Turn


@dataclass(frozen=True)
class EvokePolicy:
    recent_share: float = 0.25  # of the room
    weakest_match: float = 0.6  # of the best match's score: weak matches mislead a model more than they help it

    attention_weight: float = 1.0
    recency_weight: float = 1.0
    frequency_weight: float = 0.5
    link_weight: float = 0.5
    expectation_weight: float = 1.0

    def plan(self, turn: Turn) -> Plan:
        matches = turn.matches()
        matches = [match for match in matches if not _looks_alike(match, matches[0])]
        best_tokens = len(matches[0].block) if matches else 0
        recent_tokens = max(0, min(int(turn.room_tokens * self.recent_share), turn.room_tokens - best_tokens))
        room = turn.room_tokens - recent_tokens
        chosen: list[Match] = []
        for match in matches:
            if (chosen and match.score < self.weakest_match * chosen[0].score) or len(match.block) > room:
                break
            chosen.append(match)
            room -= len(match.block)
        return Plan(recent_tokens, _passages(chosen))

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


def _passages(matches: list[Match]) -> list[list[Summary]]:
    """Joins neighbours in reading order, and puts the best passage last, next to the question."""
    scores = {match.block: match.score for match in matches}
    passages = neighbouring(sorted(scores, key=lambda block: block.id))
    return sorted(passages, key=lambda passage: max(scores[block] for block in passage))


def _saturated(value: float) -> float:
    return value / (1 + value)
