"""One rank of an engine whose weights and KV heads are split over several processes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, distributed

from evoke_kernels.quantization import GROUP


@dataclass(frozen=True)
class Rank:
    index: int
    size: int
    join: Callable[[int], None] = lambda _: None  # given the hot tier's tokens, it returns once all ranks have met

    def share(self, count: int) -> range:
        """Its part of `count` things. Where they do not divide evenly, rank 0 has as many as any."""
        return range(-(-count * self.index // self.size), -(-count * (self.index + 1) // self.size))

    def columns(self, width: int, unit: int = GROUP) -> slice:
        """Its part of a dimension, in whole units. By default it splits no group of quantized weights."""
        units = self.share(-(-width // unit))
        return slice(min(units.start * unit, width), min(units.stop * unit, width))

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, own: slice, width: int) -> Tensor:
        """Joins the ranks' columns. A sum with zeros is exact, and unlike a gather takes parts of unequal size."""
        if self.size == 1:
            return x
        whole = x.new_zeros(*x.shape[:-1], width)
        whole[..., own] = x
        return self.all_reduce(whole)


ONLY_RANK = Rank(0, 1)
