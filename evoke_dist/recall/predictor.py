"""Guesses from a conversation's course which blocks its next turn will recall. It never affects an answer."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from evoke_dist.blocks.summary import Match, Summary

_DECAY = 0.7  # for each message
_TRACKED = 1024
_RECALLED_TOGETHER = 0.25
_NEIGHBOUR = 0.25


class Predictor:
    def __init__(self) -> None:
        self._heat: dict[int, float] = {}  # by span id

    def observe(self, matches: Sequence[Match]) -> None:
        """Takes in what one more message, a question or a reply, matched."""
        heat = {id: value * _DECAY for id, value in self._heat.items()}
        for match in matches:
            if match.score > 0:
                heat[match.block.id] = heat.get(match.block.id, 0) + match.score / matches[0].score
        self._heat = dict(heapq.nlargest(_TRACKED, heat.items(), key=lambda item: item[1]))

    def likeliest(self, spans: Mapping[int, Summary]) -> list[Summary]:
        """The session's blocks that may be needed, the likeliest first."""
        expected = defaultdict[int, float](float)
        for id, value in self._heat.items():
            if id in spans:
                expected[id] += value
                links = spans[id].usage.links
                for other in links:
                    expected[other] += _RECALLED_TOGETHER * value / len(links)
                for other in (id - 1, id + 1):
                    expected[other] += _NEIGHBOUR * value
        ranked = sorted(expected, key=lambda id: -expected[id])
        return [spans[id] for id in ranked if id in spans and not spans[id].framing]
