"""Runs the forward passes of several working sets as one batch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import ForwardPass, Mass
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.model.decoder import BaseDecoder, Run, Step, View
from evoke_kernels import PageTable, SlotView

# The logits [rows, vocabulary] on the device, and each pass's attention mass on the host. A pass that samples has one
# row, and a pass that scores has one for each of its tokens.
BatchOutput = tuple[Tensor | None, list[list[NDArray[np.float32]]]]
_DeviceOutput = tuple[Tensor | None, list[Sequence[Tensor | None]]]


def forward(decoder: BaseDecoder, pages: HotPages, passes: Sequence[ForwardPass]) -> BatchOutput:
    is_plain = all(not each.compacted and not each.scoring and each.mass in (None, Mass.TOTAL) for each in passes)
    logits, masses = (_in_one_call if decoder.stack and is_plain else _layer_by_layer)(decoder, pages, passes)
    return logits, [_to_host(mass, each.mass) for each, mass in zip(passes, masses, strict=True)]


def _in_one_call(decoder: BaseDecoder, pages: HotPages, passes: Sequence[ForwardPass]) -> _DeviceOutput:
    views = [
        SlotView(
            len(each.tokens),
            bool(each.sampling),
            torch.from_numpy(each.slots),
            torch.zeros(decoder.cache.pools[0].pages.kv_heads, len(each.slots)) if each.mass else None,
        )
        for each in passes
    ]
    tokens = torch.from_numpy(np.concatenate([each.tokens for each in passes]))
    positions = torch.from_numpy(np.concatenate([each.positions for each in passes]))
    return decoder.forward_stacked(pages.pools[0], tokens, positions, views), [[view.mass] for view in views]


def _layer_by_layer(decoder: BaseDecoder, pages: HotPages, passes: Sequence[ForwardPass]) -> _DeviceOutput:
    def tensor(values: NDArray[np.int32]) -> Tensor:
        return torch.from_numpy(values).to(pages.device)

    def by_layer(slots: Slots) -> list[Tensor]:
        return list((first_pages + tensor(slots)).split_with_sizes(heads))

    first_pages = tensor(pages.first_pages)
    heads = [pool.pages.kv_heads for pool in decoder.cache.pools for _ in range(pool.layers)]
    views, positions, row = [], [], 0
    for each in passes:
        tables = by_layer(each.slots)
        if part := each.compacted:
            tables = [
                torch.cat((table[:, : part.start], tensor(own), table[:, part.end :]), 1)
                for table, own in zip(tables, part.tables, strict=True)
            ]
        # A new token has one position in all layers, so layers of different lengths are aligned at their ends.
        lengths = [table.shape[1] for table in tables]
        counted = torch.arange(max(lengths), dtype=torch.int32, device=pages.device)
        shapes = {table.shape for table in tables}
        aligned = {shape: counted[-shape[1] :].expand(shape) for shape in shapes}
        positions.append(each.positions + np.int32(max(lengths) - len(each.slots)))
        mass: list[Tensor | None] = [None] * len(tables)
        if each.mass is Mass.TOTAL:
            totals = {shape: torch.zeros(shape, device=pages.device) for shape in shapes}
            mass = [totals[table.shape] for table in tables]
        elif each.mass:
            mass = [torch.zeros(table.shape, device=pages.device) for table in tables]
        is_last = bool(each.positions[0] == len(each.slots) - len(each.tokens))
        placed = [PageTable(table, aligned[table.shape], is_last) for table in tables]
        views.append(View(slice(row, row := row + len(each.tokens)), placed, mass, each.mass is Mass.PEAKS))
    logit_rows = [
        row
        for each, view in zip(passes, views, strict=True)
        for row in range(view.rows.start if each.scoring else view.rows.stop - bool(each.sampling), view.rows.stop)
    ]
    step = Step(
        tokens=tensor(np.concatenate([each.tokens for each in passes])),
        positions=tensor(np.concatenate(positions)),
        new_pages=by_layer(np.concatenate([_written_slots(pages, each) for each in passes])),
        views=views,
        logit_rows=tensor(np.array(logit_rows, np.int32)) if logit_rows else None,
        runs=[run for each, view in zip(passes, views, strict=True) for run in _runs(each, view.rows.start)],
    )
    return decoder.forward(pages.pools, step), [view.mass for view in views]


def _written_slots(pages: HotPages, work: ForwardPass) -> Slots:
    """KV that exists may be shared or rounded, so what is computed again goes to a spare slot."""
    slots, carry = work.slots[work.positions], work.carry
    if not carry or carry.writes is None:
        return slots
    return np.where(carry.writes[carry.start :][: len(slots)], slots, pages.spare_slots[0])


def _runs(work: ForwardPass, first_row: int) -> list[Run]:
    """Cuts a pass at its stops, and adds the states that the step will fill to its carry."""
    if not (carry := work.carry):
        return []
    for passed in [at for at in carry.states if at < carry.start and at not in carry.stops]:
        del carry.states[passed]
    end, runs = carry.start + len(work.tokens), []
    for before, after in pairwise([carry.start, *(at for at in carry.stops if carry.start < at < end), end]):
        carry.states[after] = {}
        rows = slice(first_row + before - carry.start, first_row + after - carry.start)
        runs.append(Run(rows, carry.states[before], carry.states[after]))
    return runs


def _to_host(masses: Sequence[Tensor | None], kind: Mass | None) -> list[NDArray[np.float32]]:
    distinct = {id(mass): mass for mass in masses if mass is not None}  # for TOTAL, layers share their tensors
    found = [mass.cpu().numpy() for mass in distinct.values()]
    return [np.concatenate(found).sum(axis=0)] if kind is Mass.TOTAL else found
