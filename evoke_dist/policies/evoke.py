"""The default policy. It picks the best matches, has the planner fill the rest, and evicts by expected use."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from evoke_dist.blocks.summary import (
    Match,
    Summary,
    adjacent_runs,
    by_passage,
    count_tokens,
    look_alike,
    passage_of,
    text_of,
)
from evoke_dist.context.plan import Plan
from evoke_dist.policies.interface import Policy, Pressure, Turn, check_range

_PLACEMENTS = ("best_last", "best_first", "time")
_SHARES = ("recent_share", "standing_share", "weakest_match")
_STRONG_MATCH = 0.5  # as a share of the best score
_STRONG_TOKENS = 512
_LEADING = 3
_LEAST_RECORDS = 8
_MOST_ANSWERS = 2
_STANDING_ALONE_TERMS = 4  # a look-up with fewer words may lean on the last exchange
_MOST_WORDS = 0.5  # these two are shares of the question's words that the session has, weighted by rarity
_ALL_WORDS = 0.95


@dataclass(frozen=True)
class EvokePolicy(Policy):
    recent_share: float = 0.25  # the share of the free budget that goes to recent text
    weakest_match: float = 0.0  # as a share of the best score; above 0, the room is not filled with anything weaker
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
    work: bool = True  # these three are as in Plan
    names: bool = True
    ids: bool = True
    sweeps_lists: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                check_range(self, name, 0, 1 if name in _SHARES else math.inf)
        if self.placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {', '.join(_PLACEMENTS)}, not {self.placement!r}")

    def plan(self, turn: Turn) -> Plan:
        ranked = by_passage(turn.matches())
        fullest = max(ranked[:_LEADING], key=lambda passage: passage[0].coverage, default=[])
        coverage = fullest[0].coverage if fullest and not self.near_misses else 0
        misses = _near_misses(ranked, fullest) if coverage >= _MOST_WORDS else {}
        # Where the best match is less sure, or only the earlier turns tell them apart, one may yet be the answer.
        sure = [each for each in ranked if coverage >= _ALL_WORDS and each[0].terms != fullest[0].terms]
        passed_over = {match.block: misses[match.block] for each in sure for match in each if match.block in misses}
        is_look_up = _is_look_up(turn, passed_over)
        stands_alone = is_look_up and len(fullest[0].terms) >= _STANDING_ALONE_TERMS
        allowed = [each for each in ranked if each[0].block not in misses and (each[0].terms or not is_look_up)]
        chosen = self._strong(allowed, turn.room_tokens)
        recent_tokens = min(int(turn.room_tokens * self.recent_share), turn.room_tokens - _tokens(chosen))
        return Plan(
            recent_tokens=0 if is_look_up else max(recent_tokens, 0),
            recalled=_best_last(chosen),
            refreshed={match.block for match in chosen[: self.refresh_blocks]},
            recalls_again=self.recall_again,
            passed_over=passed_over,
            recent_documents=False,
            standing_tokens=int(turn.room_tokens * self.standing_share),
            corrections=self.corrections,
            headers=True,
            work=self.work and not stands_alone,
            replies=not stands_alone,
            names=self.names,
            ids=self.ids,
            fills=not self.weakest_match and not is_look_up,
            placement=self.placement,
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

    def _strong(self, passages: list[list[Match]], room_tokens: int) -> list[Match]:
        """The matches that go next to the question. The very best may take all the room."""
        if not passages:
            return []
        least_score = (self.weakest_match or _STRONG_MATCH) * passages[0][0].score
        limit_tokens = (1 - self.recent_share) * room_tokens
        if not self.weakest_match:
            limit_tokens = min(limit_tokens, _STRONG_TOKENS)
        chosen = _best_part(passages[0], room_tokens)
        tokens = _tokens(chosen)
        for passage in passages[1:]:
            tokens += _tokens(passage)
            if passage[0].score < least_score or tokens > limit_tokens:
                break
            chosen += passage
        return chosen


def _is_look_up(turn: Turn, near_misses: Collection[Summary]) -> bool:
    """Whether the question picks one of many like records in a long session. More text would then add nothing."""
    if turn.is_step or len(set(map(passage_of, near_misses))) < _LEAST_RECORDS:
        return False
    if sum(passage[0].coverage >= _ALL_WORDS for passage in by_passage(turn.matches())) > _MOST_ANSWERS:
        return False
    return count_tokens(turn.latest(3 * turn.room_tokens)) > turn.room_tokens * 3 // 2


def _near_misses(ranked: list[list[Match]], fullest: list[Match]) -> dict[Summary, str]:
    """Finds the rows, records and paragraphs about other subjects. Returns their blocks, each with the reason.

    They lack one of the question's words that the fullest match has, and are worded as it is.
    """
    held = fullest[0].terms + fullest[0].context_terms
    text = text_of(match.block for match in fullest)
    found = dict[Summary, str]()
    for passage in ranked:
        blocks = [match.block for match in passage]
        own = {*passage[0].terms, *passage[0].context_terms}
        is_lesser = set(passage[0].terms) < set(fullest[0].terms) or own < set(held)
        if is_lesser and look_alike(text_of(blocks), text):
            lacked = next(term for term in held if term not in passage[0].terms)
            found |= dict.fromkeys(blocks, f"it lacks {lacked!r}, which a better match has")
    return found


def _tokens(matches: Sequence[Match]) -> int:
    return sum(len(match.block) for match in matches)


def _best_part(passage: list[Match], room_tokens: int) -> list[Match]:
    """The blocks that fit, of a passage that does not."""
    return [match for end, match in enumerate(passage, 1) if _tokens(passage[:end]) <= room_tokens]


def _best_last(matches: list[Match]) -> list[list[Summary]]:
    """Joins adjacent blocks into passages, and orders them."""
    scores = {match.block: match.score for match in matches}
    passages = adjacent_runs(sorted(scores, key=lambda block: block.id))
    return sorted(passages, key=lambda passage: max(scores[block] for block in passage))


def _saturated(value: float) -> float:
    return value / (1 + value)
