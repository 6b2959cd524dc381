"""The hot tier's tensor, and copies into and out of it. Any thread may copy while a step runs."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from evoke_dist.blocks.format import HEADER_BYTES, write_header
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.engine.scheduler.batching import StepLimits
from evoke_dist.engine.scheduler.page_pool import PageIds, Slots
from evoke_dist.model.loading import Model
from evoke_kernels import packed_bytes

warnings.filterwarnings(
    "ignore", "The given buffer is not writable", module=__package__ or ""
)  # payloads are only read

_SPARE_SLOTS = StepLimits.decodes  # one for each decode of a step


class HotPages:
    """A table is whole slots, as `of` gives them. If there is only one pool, it may be any pages."""

    def __init__(self, model: Model) -> None:
        decoder, cache = model.decoder, model.decoder.cache
        self._kernels, self.device = decoder.kernels, decoder.kernels.device
        slots = model.hot_tokens + (_SPARE_SLOTS if decoder.capturable else bool(cache.state_numbers))
        sizes = [pool.rows * slots * 2 * pool.pages.head_dim for pool in cache.pools]
        self.tensor = torch.empty(sum(sizes), dtype=model.dtype, device=self.device)
        pieces = zip(self.tensor.split_with_sizes(sizes), cache.pools, strict=True)
        self.pools = [piece.view(-1, 2, pool.pages.head_dim) for piece, pool in pieces]  # each [pages, 2, head_dim]
        rows = [np.arange(pool.rows, dtype=np.int32) for pool in cache.pools]
        self.first_pages: PageIds = np.concatenate(rows)[:, None] * slots
        self._pool_starts = np.cumsum([pool.rows for pool in cache.pools[:-1]], dtype=int)  # among a table's rows
        self.spare_slots = np.arange(model.hot_tokens, slots, dtype=np.int32)  # the executor's own
        self.slots, self.token_bytes = model.hot_tokens, decoder.shape.kv_bytes_per_token(model.dtype)
        # Torch reuses the streams of each priority in turn, and graphs are captured on one of the default priority.
        self._copies = torch.cuda.Stream(priority=-1) if self.device.type == "cuda" else None

    def of(self, slots: Slots) -> PageIds:
        """The pages of these slots: [each pool's layers * kv_heads, slots]. Each pool counts its own pages."""
        return self.first_pages + slots

    def payload_bytes(self, table: PageIds, bits: int) -> int:
        return sum(section.stop - section.start for _, _, section in self._sections(table, bits))

    def copy_out(self, table: PageIds, bits: int = 0) -> memoryview:
        return self._gather(table, bits)[HEADER_BYTES:]

    def to_block(self, key: BlockKey, table: PageIds, bits: int = 0) -> memoryview:
        """The pages as a stored block. They are gathered right behind its header, to save a copy."""
        write_header(key, block := self._gather(table, bits))
        return block

    def copy_in(self, table: PageIds, payload: memoryview, bits: int = 0) -> None:
        """On a GPU this returns once the payload is in pinned memory. The next step waits for the transfer."""
        with self._copying():
            staged = self._staged(torch.frombuffer(payload, dtype=torch.uint8))
            for pool, own, section in self._sections(table, bits):
                self._kernels.unpack(pool, self._table(own), staged[section], bits)

    def move(self, sources: PageIds, targets: PageIds) -> None:
        with self._copying():
            self.move_in_step(sources, targets)

    def move_in_step(self, sources: PageIds, targets: PageIds) -> None:
        """Moves pages on the calling thread's stream, after the passes that it has launched."""
        (pool,) = self.pools
        pool[self._table(targets)] = pool[self._table(sources)]

    def wait_for_step(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def wait_for_copies(self) -> None:
        """Makes the next step wait for the copies that have been started."""
        if self._copies:
            torch.cuda.current_stream().wait_stream(self._copies)

    def copy_in_order(self) -> None:
        """Puts all later copies on the steps' own stream, so that none overlaps a step."""
        if self._copies:
            self._copies.synchronize()
            self._copies = torch.cuda.default_stream()

    def _gather(self, table: PageIds, bits: int) -> memoryview:
        """Returns room for a header, and then the payload."""
        sections = self._sections(table, bits)
        block = self._host_buffer(HEADER_BYTES + sections[-1][2].stop, torch.uint8)
        with self._copying():
            for pool, own, section in sections:
                if self._copies or section.start % pool.itemsize:  # a codec's section may begin at any byte
                    block[HEADER_BYTES:][section].copy_(self._kernels.pack(pool, self._table(own), bits))
                else:
                    self._kernels.pack(pool, self._table(own), bits, block[HEADER_BYTES:][section])
        return block.numpy().data

    def _sections(self, table: PageIds, bits: int) -> list[tuple[Tensor, PageIds, slice]]:
        """Each pool, its rows of the table, and its bytes of their payload."""
        sections, start = [], 0
        tables = np.split(table, self._pool_starts) if len(self.pools) > 1 else [table]
        for pool, own in zip(self.pools, tables, strict=True):
            end = start + packed_bytes(len(own), own.shape[1], pool.shape[2], pool.dtype, bits)
            sections.append((pool, own, slice(start, end)))
            start = end
        return sections

    def _host_buffer(self, length: int, dtype: torch.dtype) -> Tensor:
        """On a GPU it comes from torch's arena of pinned memory, which reuses it only once its transfer has ended."""
        return torch.empty(length, dtype=dtype, pin_memory=self.device.type == "cuda")

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        with torch.cuda.stream(self._copies) if self._copies else contextlib.nullcontext():
            yield

    def _table(self, table: PageIds) -> Tensor:
        return self._staged(torch.from_numpy(np.ascontiguousarray(table)))

    def _staged(self, data: Tensor) -> Tensor:
        if not self._copies:
            return data
        pinned = self._host_buffer(data.numel(), data.dtype).view_as(data)
        np.copyto(pinned.numpy(), data.numpy())
        return pinned.to(self.device, non_blocking=True)
