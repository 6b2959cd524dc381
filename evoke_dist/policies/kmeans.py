"""Lloyd's k-means with k-means++ seeding. The same points always give the same centres."""

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float32]  # [count, width]

_STARTS = 10
_MAX_ROUNDS = 100


def cluster(points: Points, count: int) -> Points:
    """The centres of the best of several runs."""
    random = np.random.default_rng(0)
    runs = [refine(points, _seeds(points, count, random)) for _ in range(_STARTS)]
    return min(runs, key=lambda centres: _distances(points, centres).min(axis=1).sum())


def refine(points: Points, centres: Points) -> Points:
    """The centres keep their order. One that is left without points moves to the point that is served worst."""
    for _ in range(_MAX_ROUNDS):
        distances = _distances(points, centres)
        nearest = distances.argmin(axis=1)
        worst_served = iter(np.argsort(-distances.min(axis=1), kind="stable"))
        moved = np.empty_like(centres)
        for number in range(len(centres)):
            own = points[nearest == number]
            moved[number] = own.mean(axis=0) if len(own) else points[next(worst_served)]
        if np.array_equal(moved, centres):
            break
        centres = moved
    return centres


def _seeds(points: Points, count: int, random: np.random.Generator) -> Points:
    chosen = [int(random.integers(len(points)))]
    weights = np.full(len(points), np.inf)
    while len(chosen) < count:
        weights = np.minimum(weights, _distances(points, points[chosen[-1:]])[:, 0])
        chosen.append(int(random.choice(len(points), p=weights / weights.sum() if weights.any() else None)))
    return points[chosen]


def _distances(points: Points, centres: Points) -> Points:
    """Squared, [points, centres]."""
    squares: Points = (points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1)
    return squares.clip(0)
