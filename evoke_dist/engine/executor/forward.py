"""Runs the forward passes of several working sets as one batch."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import ForwardPass, Mass
from evoke_dist.model.decoder import BaseDecoder, Step, View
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
            torch.zeros(decoder.kv_heads, len(each.slots)) if each.mass else None,
        )
        for each in passes
    ]
    tokens = torch.from_numpy(np.concatenate([each.tokens for each in passes]))
    positions = torch.from_numpy(np.concatenate([each.positions for each in passes]))
    return decoder.forward_stacked(pages.tensor, tokens, positions, views), [[view.mass] for view in views]


def _layer_by_layer(decoder: BaseDecoder, pages: HotPages, passes: Sequence[ForwardPass]) -> _DeviceOutput:
    def tensor(values: NDArray[np.int32]) -> Tensor:
        return torch.from_numpy(values).to(pages.device)

    layers, first_pages = decoder.shape.layers, tensor(pages.first_pages).view(-1, decoder.kv_heads, 1)
    views, positions, row = [], [], 0
    for each in passes:
        tables = list((first_pages + tensor(each.slots)).unbind())
        if part := each.compacted:
            tables = [
                torch.cat((table[:, : part.start], tensor(own), table[:, part.end :]), 1)
                for table, own in zip(tables, part.tables, strict=True)
            ]
        # A new token has one position in all layers, so layers of different lengths are aligned at their ends.
        lengths = [table.shape[1] for table in tables]
        counted = torch.arange(max(lengths), dtype=torch.int32, device=pages.device).expand(len(tables[0]), -1)
        aligned = {length: counted[:, -length:] for length in set(lengths)}
        positions.append(each.positions + np.int32(max(lengths) - len(each.slots)))
        mass: list[Tensor | None] = [None] * layers
        if each.mass is Mass.TOTAL:
            mass = [torch.zeros(tables[0].shape, device=pages.device)] * layers
        elif each.mass:
            mass = [torch.zeros(table.shape, device=pages.device) for table in tables]
        is_last = bool(each.positions[0] == len(each.slots) - len(each.tokens))
        placed = [PageTable(table, aligned[length], is_last) for table, length in zip(tables, lengths, strict=True)]
        views.append(View(slice(row, row := row + len(each.tokens)), placed, mass, each.mass is Mass.PEAKS))
    logit_rows = [
        row
        for each, view in zip(passes, views, strict=True)
        for row in range(view.rows.start if each.scoring else view.rows.stop - bool(each.sampling), view.rows.stop)
    ]
    step = Step(
        tokens=tensor(np.concatenate([each.tokens for each in passes])),
        positions=tensor(np.concatenate(positions)),
        new_pages=(first_pages + tensor(np.concatenate([each.slots[each.positions] for each in passes]))).unbind(),
        views=views,
        logit_rows=tensor(np.array(logit_rows, np.int32)) if logit_rows else None,
    )
    return decoder.forward(pages.tensor, step), [view.mass for view in views]


def _to_host(masses: Sequence[Tensor | None], kind: Mass | None) -> list[NDArray[np.float32]]:
    found = [mass.cpu().numpy() for mass in masses[: 1 if kind is Mass.TOTAL else None] if mass is not None]
    return [found[0].sum(axis=0)] if kind is Mass.TOTAL else found
