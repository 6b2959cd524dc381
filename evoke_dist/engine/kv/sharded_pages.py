"""The hot tier of an engine with several ranks. Each has its own KV heads, and a stored block has them all."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evoke_dist.blocks.format import HEADER_BYTES
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import ForwardPass
from evoke_dist.engine.scheduler.page_pool import PageIds, Slots
from evoke_dist.model.loading import Model
from evoke_dist.model.parallel import Rank
from evoke_kernels import packed_bytes


class Follower(Protocol):
    """A rank other than 0. If it has failed, its futures raise UnavailableError."""

    def forward(self, passes: Sequence[ForwardPass]) -> Future[list[list[NDArray[np.float32]]]]:
        """Gives each pass's attention mass, over that rank's heads."""

    def copy_out(self, slots: Slots) -> Future[bytes]: ...

    def copy_in(self, slots: Slots, payload: bytes) -> Future[None]: ...


class ShardedPages(HotPages):
    """Its tables must be whole slots, as `of` gives them. Ranks exchange raw KV, and rank 0 applies any codec."""

    def __init__(self, model: Model, followers: Sequence[Follower]) -> None:
        super().__init__(model)
        self._followers, self._shape, size = followers, model.decoder.shape, len(followers) + 1
        self._heads = [len(Rank(index, size).share(self._shape.kv_heads)) for index in range(size)]

    def payload_bytes(self, table: PageIds, bits: int) -> int:
        shape = self._shape
        return packed_bytes(shape.layers * shape.kv_heads, table.shape[1], shape.head_dim, self.tensor.dtype, bits)

    def copy_in(self, table: PageIds, payload: memoryview, bits: int = 0) -> None:
        whole = _as_tensor(payload)
        if bits:
            raw = torch.empty(self.payload_bytes(table, 0), dtype=torch.uint8, device=self.device)
            self._kernels.unpack(*self._as_pool(raw), whole.to(self.device), bits)
            whole = raw.cpu()
        shares = whole.view(self._shape.layers, self._shape.kv_heads, -1).split_with_sizes(self._heads, dim=1)
        own, *others = (share.numpy().tobytes() for share in shares)
        sent = [follower.copy_in(table[0], share) for follower, share in zip(self._followers, others, strict=True)]
        super().copy_in(table, memoryview(own))
        for each in sent:
            each.result()

    def _gather(self, table: PageIds, bits: int) -> memoryview:
        theirs = [follower.copy_out(table[0]) for follower in self._followers]
        parts = [super()._gather(table, 0)[HEADER_BYTES:], *(memoryview(each.result()) for each in theirs)]
        payloads = zip(parts, self._heads, strict=True)
        whole = torch.cat(
            [_as_tensor(it).view(self._shape.layers, heads, -1) for it, heads in payloads], dim=1
        ).flatten()
        if bits:
            whole = self._kernels.pack(*self._as_pool(whole.to(self.device)), bits).cpu()
        return functional.pad(whole, (HEADER_BYTES, 0)).numpy().data

    def _as_pool(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """A raw payload as a pool of pages, and the table of them all."""
        pool = raw.view(self.tensor.dtype).view(-1, 2, self._shape.head_dim)
        pages = torch.arange(len(pool), dtype=torch.int32, device=self.device)
        return pool, pages.view(self._shape.layers * self._shape.kv_heads, -1)


def _as_tensor(payload: bytes | memoryview) -> Tensor:
    return torch.frombuffer(payload, dtype=torch.uint8)
