"""What a model's layers keep between tokens. Layers that are alike share a pool of pages."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from evoke_dist.model.parallel import Rank
from evoke_kernels import packed_bytes

STATE_DTYPE = torch.float32  # of a stored recurrent state
STATES_PER_REQUEST = 4  # in memory: before its reply, after its last block, and before and after a step


@dataclass(frozen=True)
class Pages:
    """What one layer keeps of a token: a page of [2, head_dim] for each KV head."""

    kv_heads: int
    head_dim: int
    is_latent: bool = False  # with MLA, the page's numbers are the unrotated RoPE key and then the latent

    def is_split(self, ranks: int) -> bool:
        """Whether each rank has only some of the heads. Otherwise each has them all."""
        return 1 < ranks <= self.kv_heads

    def on(self, rank: Rank) -> "Pages":
        return replace(self, kv_heads=len(rank.share(self.kv_heads))) if self.is_split(rank.size) else self


@dataclass(frozen=True)
class Pool:
    layers: int
    pages: Pages

    @property
    def rows(self) -> int:
        """Its pages in one slot."""
        return self.layers * self.pages.kv_heads

    def payload_bytes(self, tokens: int, dtype: torch.dtype, bits: int = 0) -> int:
        return packed_bytes(self.rows, tokens, self.pages.head_dim, dtype, bits)


@dataclass(frozen=True)
class CacheLayout:
    """A block holds the pools one after another. A layer that reads another layer's KV is in no pool."""

    pools: tuple[Pool, ...]
    state_numbers: int = 0  # in one state of all recurrent layers

    @staticmethod
    def of(layers: Iterable[Pages], state_numbers: int = 0) -> "CacheLayout":
        return CacheLayout(tuple(Pool(count, pages) for pages, count in Counter(layers).items()), state_numbers)

    @property
    def layers(self) -> int:
        """Those that keep pages."""
        return sum(pool.layers for pool in self.pools)

    @property
    def state_bytes(self) -> int:
        return self.state_numbers * STATE_DTYPE.itemsize

    @property
    def name(self) -> str:
        """Block keys cover it."""
        return ", ".join(
            f"{'latent' if pool.pages.is_latent else 'unrotated'} "
            f"[{pool.layers}][{pool.pages.kv_heads}][tokens][2][{pool.pages.head_dim}]"
            for pool in self.pools
        )

    def payload_bytes(self, tokens: int, dtype: torch.dtype, bits: int = 0) -> int:
        return sum(pool.payload_bytes(tokens, dtype, bits) for pool in self.pools)

    def on(self, rank: Rank) -> "CacheLayout":
        """The part that a rank keeps."""
        return replace(self, pools=tuple(Pool(pool.layers, pool.pages.on(rank)) for pool in self.pools))
