"""EpiCache (Kim et al., 2025): clusters the history into episodes, and keeps one compressed cache for each."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from evoke_dist.blocks.summary import Summary, count_tokens, take_fitting
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.policies.interface import Episode, Folding, Scores, TokenPolicy, check_range
from evoke_dist.policies.kmeans import cluster, refine

_WINDOW_BLOCKS = 4
_PROMPT_WINDOWS = 4  # the fewest that the authors use
_FLOOR = 0.25  # the smallest share for a layer, as a fraction of the mean share


@dataclass(frozen=True)
class EpiCachePolicy(TokenPolicy):
    episode_count: int = 4
    alpha: float = 1.1  # how strongly sensitive layers are favoured; 0 gives all layers the same share
    prompt_chunks: int = 4  # the longest scoring prompt, in chunks; it is prefilled again after every chunk

    def __post_init__(self) -> None:
        check_range(self, "episode_count", 1, 64)
        check_range(self, "alpha", 0, 16)
        check_range(self, "prompt_chunks", 1, 64)

    def folding(self, room_tokens: int) -> Folding:
        tokens = min(max(room_tokens // 6, BLOCK_TOKENS), 1024)
        return Folding(room_tokens - 2 * tokens, tokens, tokens)

    def layer_shares(self, similarity: Callable[[], Scores]) -> Scores | None:
        cosines = similarity()
        if not self.alpha or not np.ptp(cosines):
            return None
        weights = ((cosines.max() - cosines) / np.ptp(cosines)) ** self.alpha
        floor, floored = _FLOOR / len(weights), np.zeros(len(weights), bool)
        while True:  # raising some layers to the floor may push others below it
            shares = np.where(floored, floor, weights / weights[~floored].sum() * (1 - floor * floored.sum()))
            if (floored | (shares >= floor)).all():
                return shares.astype(np.float32)
            floored |= shares < floor

    def episodes(self, blocks: Sequence[Summary], centroids: Sequence[Scores], prompt_tokens: int) -> list[Episode]:
        embedded = np.array([block.embedding for block in blocks], np.float32)
        windows = np.add.reduceat(embedded, range(0, len(blocks), _WINDOW_BLOCKS))
        windows /= np.linalg.norm(windows, axis=1, keepdims=True).clip(1e-6)
        points = np.resize(windows, (max(len(windows), self.episode_count), windows.shape[1]))
        if len(centroids):  # starting from them keeps each episode matched with its existing cache
            found = refine(points, np.array(centroids, np.float32))
        else:
            found = cluster(points, self.episode_count)
        found /= np.linalg.norm(found, axis=1, keepdims=True).clip(1e-6)
        closeness, window_of = found @ windows.T, np.arange(len(blocks)) // _WINDOW_BLOCKS  # [episodes, windows]
        episodes = []
        for number, (centroid, near) in enumerate(zip(found, closeness, strict=True)):
            is_own = closeness.argmax(axis=0) == number
            ranks = np.argsort(np.lexsort((-near, ~is_own)))[window_of]  # of each block's window, own windows first
            central = itertools.compress(blocks, ranks < min(_PROMPT_WINDOWS, is_own.sum()))
            tokens = min(max(count_tokens(central), prompt_tokens), self.prompt_chunks * prompt_tokens)
            prompt = take_fitting((blocks[at] for at in np.lexsort((-embedded @ centroid, ranks))), tokens)
            episodes.append(Episode(centroid, sorted(prompt, key=lambda block: block.id)))
        return episodes

    def score(self, earlier: Scores, attention: Scores) -> Scores:
        return attention
