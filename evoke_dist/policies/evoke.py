"""The default policy. It attends to some recent text plus the best-matching blocks, and evicts by expected use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evoke_dist.blocks.summary import Match, Summary, adjacent_runs, by_passage, look_alike, text_of
from evoke_dist.policies.interface import Plan, Policy, Pressure, Turn, check_range

_PLACEMENTS = ("best_last", "best_first", "time")
_SHARES = ("recent_share", "standing_share", "weakest_match")
_EXPLAINED_MATCHES = 8
_LEADING = 3
_MOST_WORDS = 0.45  # as a share of the question's words, weighted by rarity


@dataclass(frozen=True)
class EvokePolicy(Policy):
    recent_share: float = 0.25  # the share of the free budget that goes to recent text
    weakest_match: float = 0.5  # as a share of the best score; weaker matches mislead more than they help
    placement: str = "best_last"
    refresh_blocks: int = 0  # how many of the best matches are prefilled again instead of restored
    recall_again: bool = True
    follow_ups: bool = True

    attention_weight: float = 1.0
    recency_weight: float = 1.0
    frequency_weight: float = 0.5
    link_weight: float = 0.5
    expectation_weight: float = 1.0

    standing_share: float = 0.125  # for what the user said about themselves, and for standing instructions
    corrections: bool = True
    near_misses: bool = False  # whether to recall passages that are like a better one, but about another subject

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                check_range(self, name, 0, 1 if name in _SHARES else math.inf)
        if self.placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {', '.join(_PLACEMENTS)}, not {self.placement!r}")

    def plan(self, turn: Turn) -> Plan:
        found = turn.matches()
        ranked = by_passage(found)
        lacking = {} if self.near_misses else _near_misses(ranked, turn.follows_up)
        passages = [each for each in ranked if each[0].block not in lacking]
        best_tokens = _tokens(passages[0]) if passages else 0
        recent_tokens = max(0, min(int(turn.room_tokens * self.recent_share), turn.room_tokens - best_tokens))
        room, chosen = turn.room_tokens - recent_tokens, list[Match]()
        for passage in passages:
            if chosen and passage[0].score < self.weakest_match * chosen[0].score:
                break
            if _tokens(passage) > room:
                chosen = chosen or _best_part(passage, room)
                break
            chosen += passage
            room -= _tokens(passage)
        explained = found[: len(chosen) + _EXPLAINED_MATCHES]
        return Plan(
            recent_tokens,
            _passages(chosen, self.placement),
            refreshed={match.block for match in chosen[: self.refresh_blocks]},
            recalls_again=self.recall_again,
            passed_over={match.block: lacking.get(match.block) or self._reason(match, chosen) for match in explained},
            recent_documents=not (found and found[0].terms),
            standing_tokens=int(turn.room_tokens * self.standing_share),
            corrections=self.corrections,
            headers=True,
        )

    def eviction_order(self, blocks: Sequence[Summary], pressure: Pressure) -> list[Summary]:
        return sorted(blocks, key=lambda block: (sum(self.worth(block, pressure).values()), block.id))

    def worth(self, block: Summary, pressure: Pressure) -> dict[str, float]:
        usage, (needed, sources) = block.usage, pressure.ids
        links = bool(needed & {block.id - 1, block.id + 1}) + (block.message in sources) + bool(needed & {*usage.links})
        parts = {
            "attention": self.attention_weight * _saturated(pressure.attention.get(block, usage.attention)),
            "recency": self.recency_weight * math.exp2((usage.last_turn - pressure.turn) / 4),
            "frequency": self.frequency_weight * _saturated(usage.uses),
            "links": self.link_weight * links / 3,
            "expectation": self.expectation_weight * _saturated(usage.expectation(pressure.turn)),
        }
        return {name: block.priority * part for name, part in parts.items()}

    def _reason(self, match: Match, chosen: list[Match]) -> str:
        if chosen and match.score < self.weakest_match * chosen[0].score:
            return f"its score is under {self.weakest_match:.0%} of the best"
        return "the budget had no room left"


def _near_misses(ranked: list[list[Match]], follows_up: bool) -> dict[Summary, str]:
    """Finds the passages that a small model would mistake for the answer. Returns their blocks, each with the reason.

    If a leading passage has most of the question's words, they are those that lack one of them and are worded as it is.
    """
    if not ranked:
        return {}
    fullest = max(ranked[: 1 if follows_up else _LEADING], key=lambda passage: passage[0].coverage)
    coverage = fullest[0].coverage * (2 if follows_up else 1)  # a follow-up's query has the words of two questions
    held, text, found = fullest[0].terms, text_of(match.block for match in fullest), dict[Summary, str]()
    for passage in ranked if coverage >= _MOST_WORDS else ():
        blocks = [match.block for match in passage]
        if set(passage[0].terms) < set(held) and look_alike(text_of(blocks), text):
            lacked = next(term for term in held if term not in passage[0].terms)
            found |= dict.fromkeys(blocks, f"it lacks {lacked!r}, which a better match has")
    return found


def _tokens(matches: Sequence[Match]) -> int:
    return sum(len(match.block) for match in matches)


def _best_part(passage: list[Match], room_tokens: int) -> list[Match]:
    """The blocks that fit, of a passage that does not."""
    return [match for end, match in enumerate(passage, 1) if _tokens(passage[:end]) <= room_tokens]


def _passages(matches: list[Match], placement: str) -> list[list[Summary]]:
    """Joins adjacent blocks into passages, and orders them. The last passage goes next to the question."""
    scores = {match.block: match.score for match in matches}
    passages = adjacent_runs(sorted(scores, key=lambda block: block.id))
    if placement != "time":
        passages.sort(key=lambda passage: max(scores[block] for block in passage), reverse=placement == "best_first")
    return passages


def _saturated(value: float) -> float:
    return value / (1 + value)
