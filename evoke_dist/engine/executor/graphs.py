"""Decoding on CUDA, replayed from graphs. A graph reads its slots from a buffer, so evictions never outdate it."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoke_dist.engine.executor.forward import Mass, Output, Pass, run_passes
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.model.decoder import Decoder, Step, View
from evoke_kernels import PageTable

_FEWEST_SLOTS = 512
_log = logging.getLogger(__name__)


class DecodeGraphs:
    """One graph for each batch size and length, both rounded up to a power of two."""

    def __init__(self, decoder: Decoder, pages: HotPages) -> None:
        self._decoder, self._pages = decoder, pages
        self._memory = torch.cuda.graph_pool_handle()
        self.graphs: dict[tuple[int, int], _Graph | None] = {}  # None where none could be captured

    def run(self, passes: Sequence[Pass]) -> list[Output]:
        decodes = [each for each in passes if _is_decode(each)]
        if not decodes or (graph := self._graph(decodes)) is None:
            return run_passes(self._decoder, self._pages, passes)
        others = [each for each in passes if not _is_decode(each)]
        decoded = iter(graph.replay(decodes))
        rest = iter(run_passes(self._decoder, self._pages, others) if others else ())
        return [next(decoded if _is_decode(each) else rest) for each in passes]

    def _graph(self, decodes: list[Pass]) -> "_Graph | None":
        slots = max(_FEWEST_SLOTS, *(len(each.slots) for each in decodes))
        size = (1 << (len(decodes) - 1).bit_length(), 1 << (slots - 1).bit_length())
        if size not in self.graphs:
            try:
                self.graphs[size] = _Graph(self._decoder, self._pages, *size, decodes, self._memory)
            except RuntimeError:  # for want of memory, perhaps
                _log.exception("batches of %d at %d tokens are decoded without a CUDA graph", *size)
                self.graphs[size] = None
        return self.graphs[size]


def _is_decode(each: Pass) -> bool:
    return len(each.tokens) == 1 and each.wants_logits and not each.compacted and each.mass in (None, Mass.TOTAL)


class _Tables(Sequence[PageTable]):
    """Each layer's is made only when it is needed: all together they can take a gigabyte."""

    def __init__(self, first_pages: Tensor, slots: Tensor) -> None:
        self._first_pages, self._slots = first_pages, slots
        self._positions = torch.arange(slots.shape[1], dtype=torch.int32, device=slots.device)

    def __len__(self) -> int:
        return len(self._first_pages)

    def __getitem__(self, layer: Any) -> Any:
        pages = self._first_pages[layer] + self._slots[:, None]  # [batch, kv_heads, slots]
        return PageTable(pages, self._positions.expand_as(pages))


class _Graph:
    """Slots past a token's own position are hidden from it, so a row needs no length. Spare rows repeat the first."""

    def __init__(
        self, decoder: Decoder, pages: HotPages, batch: int, slots: int, first: list[Pass], memory: Any
    ) -> None:
        shape, device = decoder.shape, pages.device
        self._staged = torch.zeros(
            batch, 3 + slots, dtype=torch.int32, pin_memory=True
        )  # token, place, its slot, slots
        self._inputs = inputs = torch.empty_like(self._staged, device=device)
        first_pages = torch.from_numpy(pages.first_pages).to(device).view(shape.layers, shape.kv_heads, 1)
        rows = torch.arange(batch, device=device)
        self._constants = (first_pages, rows)  # the graph holds only their addresses

        def step() -> Tensor:
            mass = torch.zeros(batch, shape.kv_heads, slots, device=device)
            view = View(slice(0, batch), _Tables(first_pages, inputs[:, 3:]), [mass] * shape.layers)
            new_pages = (first_pages + inputs[:, 2]).contiguous().unbind()
            logits = decoder.forward(
                pages.tensor, Step(inputs[:, 0], inputs[:, 1].contiguous(), new_pages, [view], rows)
            )
            assert logits is not None
            return torch.cat((logits.float(), mass.sum(dim=1)), dim=1)

        self._stage(first)
        step()  # compiles the kernels. It writes just what the replay will write again.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, memory, capture_error_mode="thread_local"):  # others go on copying
            self._outputs = step()
        self._fetched = torch.empty_like(self._outputs, device="cpu", pin_memory=True)
        self._vocabulary = shape.vocabulary

    def replay(self, decodes: list[Pass]) -> list[Output]:
        self._stage(decodes)
        self._graph.replay()
        fetched = self._fetched[: len(decodes)].copy_(self._outputs[: len(decodes)]).numpy().copy()
        logits, masses = np.hsplit(fetched, [self._vocabulary])
        return [
            Output(row, [mass[: len(each.slots)]] if each.mass else ())
            for each, row, mass in zip(decodes, logits, masses, strict=True)
        ]

    def _stage(self, decodes: list[Pass]) -> None:
        staged = self._staged.numpy()
        for row, each in zip(staged, decodes, strict=False):
            row[:3] = each.tokens[0], each.places[0], each.slots[each.places[0]]
            row[3 : 3 + len(each.slots)] = each.slots
        staged[len(decodes) :] = staged[0]
        self._inputs.copy_(self._staged, non_blocking=True)
