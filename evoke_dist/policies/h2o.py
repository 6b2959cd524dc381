"""H2O (Zhang et al., 2023): each KV head keeps its heavy hitters, by accumulated attention, and a recent window."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evoke_dist.policies.interface import Scores, TokenPolicy, check_range


@dataclass(frozen=True)
class H2OPolicy(TokenPolicy):
    recent_share: float = 0.5  # of the cache

    def __post_init__(self) -> None:
        check_range(self, "recent_share", 0, 1)

    def score(self, earlier: Scores, attention: Scores) -> Scores:
        return earlier + attention

    def keep(self, scores: Scores, count: int) -> NDArray[np.intp]:
        favoured = scores.copy()
        favoured[:, scores.shape[1] - int(count * self.recent_share) :] = np.inf
        return super().keep(favoured, count)
