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
from evoke_dist.model.cache_layout import CacheLayout, Pool
from evoke_dist.model.loading import Model
from evoke_dist.model.parallel import Rank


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
        self._followers = followers
        self._whole = model.decoder.shape.cache
        self._shares = [self._whole.on(Rank(index, len(followers) + 1)) for index in range(len(followers) + 1)]

    def payload_bytes(self, table: PageIds, bits: int) -> int:
        return self._whole.payload_bytes(table.shape[1], self.tensor.dtype, bits)

    def copy_in(self, table: PageIds, payload: memoryview, bits: int = 0) -> None:
        tokens, by_pool = table.shape[1], list[Sequence[Tensor]]()
        for number, section in enumerate(self._by_pool(self._whole, payload, tokens, bits)):
            pool = self._whole.pools[number]
            raw = self._unpacked(pool, section, tokens, bits) if bits else section
            heads = raw.view(pool.layers, pool.pages.kv_heads, -1)
            if pool.pages.is_split(len(self._shares)):
                by_pool.append(heads.split_with_sizes([it.pools[number].pages.kv_heads for it in self._shares], dim=1))
            else:
                by_pool.append([heads] * len(self._shares))
        own, *others = (b"".join(each.numpy().tobytes() for each in share) for share in zip(*by_pool, strict=True))
        sent = [follower.copy_in(table[0], share) for follower, share in zip(self._followers, others, strict=True)]
        super().copy_in(table, memoryview(own))
        for each in sent:
            each.result()

    def _gather(self, table: PageIds, bits: int) -> memoryview:
        theirs = [follower.copy_out(table[0]) for follower in self._followers]
        payloads = [super()._gather(table, 0)[HEADER_BYTES:], *(memoryview(each.result()) for each in theirs)]
        by_rank = [self._by_pool(*each, table.shape[1], 0) for each in zip(self._shares, payloads, strict=True)]
        sections = []
        for pool, *shares in zip(self._whole.pools, *by_rank, strict=True):
            distinct = shares if pool.pages.is_split(len(shares)) else shares[:1]
            raw = torch.cat([each.view(pool.layers, -1) for each in distinct], dim=1).flatten()
            sections.append(self._kernels.pack(*self._as_pool(pool, raw.to(self.device)), bits).cpu() if bits else raw)
        return functional.pad(torch.cat(sections), (HEADER_BYTES, 0)).numpy().data

    def _by_pool(self, layout: CacheLayout, payload: memoryview, tokens: int, bits: int) -> Sequence[Tensor]:
        sizes = [pool.payload_bytes(tokens, self.tensor.dtype, bits) for pool in layout.pools]
        return _as_tensor(payload).split_with_sizes(sizes)

    def _unpacked(self, pool: Pool, section: Tensor, tokens: int, bits: int) -> Tensor:
        raw = torch.empty(pool.payload_bytes(tokens, self.tensor.dtype), dtype=torch.uint8, device=self.device)
        self._kernels.unpack(*self._as_pool(pool, raw), section.to(self.device), bits)
        return raw.cpu()

    def _as_pool(self, pool: Pool, raw: Tensor) -> tuple[Tensor, Tensor]:
        """A pool's raw payload as pages, and the table of them all."""
        pages = raw.view(self.tensor.dtype).view(-1, 2, pool.pages.head_dim)
        return pages, torch.arange(len(pages), dtype=torch.int32, device=self.device).view(pool.rows, -1)


def _as_tensor(payload: bytes | memoryview) -> Tensor:
    return torch.frombuffer(payload, dtype=torch.uint8)
