"""A working set's forward pass, and how several become one step of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoke_dist.blocks.keys import Tokens
from evoke_dist.engine.kv.hot_pages import HotPages, Table
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.model.decoder import Decoder, Step, View
from evoke_dist.model.sampling import Logits
from evoke_kernels import PageTable, SlotView


class Mass(Enum):
    """What a pass tells of the attention that its new tokens gave to each slot."""

    TOTAL = auto()  # the sum over layers and heads
    SUMS = auto()  # the sum in each layer and KV head
    PEAKS = auto()  # the highest in each layer and KV head


@dataclass(frozen=True)
class Compacted:
    """Slots [start, end) of a working set stand for these pages, so each layer and head has tokens of its own."""

    start: int
    end: int
    tables: Sequence[Table]  # for each layer, [kv_heads, its tokens]


@dataclass(frozen=True)
class Pass:
    tokens: Tokens
    places: Slots  # of the tokens in the working set, and past any compacted part
    slots: Slots  # the working set's, in order
    wants_logits: bool = False
    mass: Mass | None = None
    compacted: Compacted | None = None


@dataclass(frozen=True)
class Output:
    logits: Logits | None
    mass: Sequence[NDArray[np.float32]] = ()  # for each layer [kv_heads, its slots]; for TOTAL, one [slots]


_Results = tuple[Tensor | None, list[Sequence[Tensor | None]]]  # the logits, and each pass's mass


def run_passes(decoder: Decoder, pages: HotPages, passes: Sequence[Pass]) -> list[Output]:
    stacks = decoder.stack and all(not each.compacted and each.mass in (None, Mass.TOTAL) for each in passes)
    logits, masses = (_stacked if stacks else _by_layer)(decoder, pages, passes)
    rows = iter(() if logits is None else logits.float().cpu().numpy())
    return [
        Output(next(rows) if each.wants_logits else None, _gathered(mass, each.mass))
        for each, mass in zip(passes, masses, strict=True)
    ]


def _stacked(decoder: Decoder, pages: HotPages, passes: Sequence[Pass]) -> _Results:
    views = [
        SlotView(
            len(each.tokens),
            each.wants_logits,
            torch.from_numpy(each.slots),
            torch.zeros(decoder.shape.kv_heads, len(each.slots)) if each.mass else None,
        )
        for each in passes
    ]
    tokens = torch.from_numpy(np.concatenate([each.tokens for each in passes]))
    positions = torch.from_numpy(np.concatenate([each.places for each in passes]))
    return decoder.forward_stacked(pages.tensor, tokens, positions, views), [[view.mass] for view in views]


def _by_layer(decoder: Decoder, pages: HotPages, passes: Sequence[Pass]) -> _Results:
    def tensor(values: NDArray[np.int32]) -> Tensor:
        return torch.from_numpy(values).to(pages.device)

    layers, first_pages = decoder.shape.layers, tensor(pages.first_pages).view(-1, decoder.shape.kv_heads, 1)
    views, positions, row = [], [], 0
    for each in passes:
        tables = list((first_pages + tensor(each.slots)).unbind())
        if part := each.compacted:
            tables = [
                torch.cat((table[:, : part.start], tensor(own), table[:, part.end :]), 1)
                for table, own in zip(tables, part.tables, strict=True)
            ]
        # Layers of different lengths all end at the same position, since the new tokens have only one.
        lengths = [table.shape[1] for table in tables]
        counted = torch.arange(max(lengths), dtype=torch.int32, device=pages.device).expand(len(tables[0]), -1)
        aligned = {length: counted[:, -length:] for length in set(lengths)}
        positions.append(each.places + np.int32(max(lengths) - len(each.slots)))
        mass: list[Tensor | None] = [None] * layers
        if each.mass is Mass.TOTAL:
            mass = [torch.zeros(tables[0].shape, device=pages.device)] * layers
        elif each.mass:
            mass = [torch.zeros(table.shape, device=pages.device) for table in tables]
        placed = [PageTable(table, aligned[length]) for table, length in zip(tables, lengths, strict=True)]
        views.append(View(slice(row, row := row + len(each.tokens)), placed, mass, each.mass is Mass.PEAKS))
    logit_rows = [view.rows.stop - 1 for each, view in zip(passes, views, strict=True) if each.wants_logits]
    step = Step(
        tokens=tensor(np.concatenate([each.tokens for each in passes])),
        positions=tensor(np.concatenate(positions)),
        new_pages=(first_pages + tensor(np.concatenate([each.slots[each.places] for each in passes]))).unbind(),
        views=views,
        logit_rows=tensor(np.array(logit_rows, np.int32)) if logit_rows else None,
    )
    return decoder.forward(pages.tensor, step), [view.mass for view in views]


def _gathered(masses: Sequence[Tensor | None], kind: Mass | None) -> list[NDArray[np.float32]]:
    found = [mass.cpu().numpy() for mass in masses[: 1 if kind is Mass.TOTAL else None] if mass is not None]
    return [found[0].sum(axis=0)] if kind is Mass.TOTAL else found
