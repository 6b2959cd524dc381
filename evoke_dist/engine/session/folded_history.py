"""The log's record of a token policy's caches. The KV itself is in the store, as one block for each layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import SCRATCH, Summary


@dataclass(frozen=True, eq=False)
class Cache:
    keys: list[BlockKey]  # of its scores, then of each layer
    lengths: list[int]  # each layer's tokens
    centroid: NDArray[np.float32]

    @cached_property
    def span(self) -> Summary:
        """A placeholder for the cache in the hot tier, with one token for each slot that the cache takes."""
        return Summary(SCRATCH, np.zeros(slots_for(self.lengths), np.int32), framing=True, key=self.keys[0])


@dataclass(frozen=True)
class FoldedHistory:
    recipe: bytes  # a digest of the policy, its room and the key space; if it changes, the history is folded again
    through: int  # the id of the last span that is in the caches
    caches: list[Cache]

    @property
    def keys(self) -> list[BlockKey]:
        return [key for cache in self.caches for key in cache.keys]

    def encode(self) -> list[Any]:
        return [
            self.recipe,
            self.through,
            [[c.keys, c.lengths, c.centroid.astype("<f4").tobytes()] for c in self.caches],
        ]

    @staticmethod
    def decode(fields: list[Any]) -> "FoldedHistory":
        recipe, through, caches = fields
        return FoldedHistory(
            recipe, through, [Cache(keys, lengths, np.frombuffer(raw, "<f4")) for keys, lengths, raw in caches]
        )


def slots_for(lengths: list[int]) -> int:
    return -(-sum(lengths) // len(lengths))
