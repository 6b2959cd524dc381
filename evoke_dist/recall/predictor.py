"""Predicts which blocks a session's next turn will recall, for prefetching. It never affects an answer."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from evoke_dist.blocks.summary import Match, Summary

_DECAY = 0.7  # per message
_MAX_TRACKED_BLOCKS = 1024
_LINK_WEIGHT = 0.25
_NEIGHBOUR_WEIGHT = 0.25


class Predictor:
    def __init__(self) -> None:
        self._scores: dict[int, float] = {}  # a decaying sum of match scores, by span id

    def observe(self, matches: Sequence[Match]) -> None:
        """Updates the scores with the search results for one more message, either a question or a reply."""
        scores = {id: value * _DECAY for id, value in self._scores.items()}
        for match in matches:
            if match.score > 0:
                scores[match.block.id] = scores.get(match.block.id, 0) + match.score / matches[0].score
        self._scores = dict(heapq.nlargest(_MAX_TRACKED_BLOCKS, scores.items(), key=lambda item: item[1]))

    def likeliest(self, spans: Mapping[int, Summary]) -> list[Summary]:
        """Returns the blocks that the next turn may need, most likely first."""
        expected = defaultdict[int, float](float)
        for id, value in self._scores.items():
            if id in spans:
                expected[id] += value
                links = spans[id].usage.links
                for other in links:
                    expected[other] += _LINK_WEIGHT * value / len(links)
                for other in (id - 1, id + 1):
                    expected[other] += _NEIGHBOUR_WEIGHT * value
        ranked = sorted(expected, key=lambda id: -expected[id])
        return [spans[id] for id in ranked if id in spans and not spans[id].framing]
