"""Decodes by replaying CUDA graphs. A graph reads its slots from a buffer, so it stays valid after evictions.

On a CPU the same buffers are filled and the step is run again in place of a replay, so that tests can check them.
"""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoke_dist.engine.executor.forward import BatchOutput, forward
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.batching import StepLimits
from evoke_dist.engine.scheduler.needs import ForwardPass, Mass
from evoke_dist.model.decoder import BaseDecoder, Step, View
from evoke_kernels import PageTable

_MIN_SLOTS = 512
_MIXED_BATCH = 64  # up to this size, a batch in which one sequence is long has its graph from the start
_log = logging.getLogger(__name__)


def is_decode(each: ForwardPass) -> bool:
    return len(each.tokens) == 1 and bool(each.sampling) and not each.compacted and each.mass in (None, Mass.TOTAL)


class DecodeGraphs:
    """Keeps a graph for each batch size and length, both rounded up to a power of two, with and without mass."""

    def __init__(self, decoder: BaseDecoder, pages: HotPages) -> None:
        self._decoder, self._pages = decoder, pages
        self._memory = torch.cuda.graph_pool_handle() if pages.device.type == "cuda" else None
        self.graphs: dict[tuple[int, int, bool], _Graph | None] = {}  # None where the capture failed

    def warm_up(self) -> None:
        """Captures graphs of up to the longest budget, largest first, so that the others reuse that one's memory.

        A large batch that would not fit the hot tier if all its sequences were long is captured when it is first seen.
        This writes slot 0, so no session may have pages yet.
        """
        batches = [1 << power for power in range(StepLimits.decodes.bit_length())]
        doublings = ((self._decoder.max_positions - 1) // _MIN_SLOTS).bit_length()
        lengths = [_MIN_SLOTS << power for power in range(doublings + 1)]
        zeros = np.zeros(lengths[-1], np.int32)
        for batch, slots, mass in itertools.product(batches[::-1], lengths[::-1], (Mass.TOTAL, None)):
            if batch <= _MIXED_BATCH or batch * slots <= 2 * self._pages.slots:
                self._graph([ForwardPass(zeros[:1], zeros[:1], zeros[:slots], mass=mass)] * batch)

    def can_replay(self, decodes: list[ForwardPass]) -> bool:
        return self._graph(decodes) is not None

    def launch(self, decodes: list[ForwardPass]) -> Callable[[], BatchOutput]:
        """Starts the passes, and returns a function that collects their output. It is valid until the next launch."""
        if graph := self._graph(decodes):
            graph.replay(decodes)
            return functools.partial(graph.collect, decodes)
        output = forward(self._decoder, self._pages, decodes)
        return lambda: output

    def _graph(self, decodes: list[ForwardPass]) -> "_Graph | None":
        slots = max(_MIN_SLOTS, *(len(each.slots) for each in decodes))
        size = (1 << (len(decodes) - 1).bit_length(), 1 << (slots - 1).bit_length(), any(d.mass for d in decodes))
        if size not in self.graphs:
            try:
                self.graphs[size] = _Graph(self._decoder, self._pages, *size, decodes, self._memory)
            except RuntimeError:  # out of memory, for example
                _log.exception("batches of %d at %d tokens are decoded without a CUDA graph", *size[:2])
                self.graphs[size] = None
                if self._memory:  # torch refuses a memory pool whose last graph has been deleted
                    self._memory = torch.cuda.graph_pool_handle()
        return self.graphs[size]


def _tables(first_pages: Tensor, slots: Tensor) -> list[PageTable]:
    """Each layer's table, from [layers, kv_heads, 1] and [batch, slots]. They are views, so padding costs nothing."""
    pages = slots[:, None].expand(-1, first_pages.shape[1], -1)
    positions = torch.arange(slots.shape[1], dtype=torch.int32, device=slots.device).expand_as(pages)
    return [PageTable(pages, positions, first_pages=own) for own in first_pages[..., 0]]


class _Graph:
    """A row needs no length, because attention stops at its token's position. Spare rows repeat the shortest."""

    def __init__(
        self,
        decoder: BaseDecoder,
        pages: HotPages,
        batch: int,
        slots: int,
        with_mass: bool,
        first: list[ForwardPass],
        memory: Any,
    ) -> None:
        self._decoder, self._pages, self._with_mass = decoder, pages, with_mass
        (pool,), on_cuda = decoder.cache.pools, pages.device.type == "cuda"
        # Each row holds a token, its position, its slot, and then the slots of its working set.
        self._staged = torch.zeros(batch, 3 + slots, dtype=torch.int32, pin_memory=on_cuda)
        self._inputs = torch.empty_like(self._staged, device=pages.device)
        self._first_pages = torch.from_numpy(pages.first_pages).to(pages.device).view(pool.layers, -1, 1)
        self._rows = torch.arange(batch, device=pages.device)
        self._graph = torch.cuda.CUDAGraph() if on_cuda else None
        if self._graph:
            self._stage(first)
            self._step()  # compiles the kernels; it writes the same KV that the replay will write
            with torch.cuda.graph(self._graph, memory, capture_error_mode="thread_local"):  # other threads keep copying
                self._outputs = self._step()

    def replay(self, decodes: list[ForwardPass]) -> None:
        self._stage(decodes)
        if self._graph:
            self._graph.replay()
        else:
            self._outputs = self._step()

    def collect(self, decodes: list[ForwardPass]) -> BatchOutput:
        logits, mass = self._outputs
        rows = () if mass is None else tuple(mass[: len(decodes)].cpu().numpy())
        masses = [[rows[row][: len(each.slots)]] if each.mass else [] for row, each in enumerate(decodes)]
        return logits[: len(decodes)], masses

    def _step(self) -> tuple[Tensor, Tensor | None]:
        (layers, kv_heads, _), inputs, batch = self._first_pages.shape, self._inputs, len(self._rows)
        slots = inputs[:, 3:]
        mass = torch.zeros(batch, kv_heads, slots.shape[1], device=slots.device) if self._with_mass else None
        view = View(slice(0, batch), _tables(self._first_pages, slots), [mass] * layers)
        new_pages = (self._first_pages + inputs[:, 2]).contiguous().unbind()
        step = Step(inputs[:, 0], inputs[:, 1].contiguous(), new_pages, [view], self._rows)
        logits = self._decoder.forward(self._pages.pools, step)
        assert logits is not None
        return logits, None if mass is None else mass.sum(dim=1)

    def _stage(self, decodes: list[ForwardPass]) -> None:
        staged = self._staged.numpy()
        shortest = min(decodes, key=lambda each: len(each.slots))
        for row, each in zip(staged, decodes + [shortest] * (len(staged) - len(decodes)), strict=True):
            row[:3] = each.tokens[0], each.positions[0], each.slots[each.positions[0]]
            row[3 : 3 + len(each.slots)] = each.slots
        self._inputs.copy_(self._staged, non_blocking=True)
