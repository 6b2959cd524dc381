"""All of a decoder's layers as one native call, for working sets whose layers and heads hold the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evoke_kernels.interface import Layer, Linear
from evoke_kernels.native import DTYPE_CODES, NO_WINDOW, NativeKernels, NativeLinear, address


class SlotView(NamedTuple):
    rows: int
    wants_output: bool
    slots: Tensor  # [slots] int32. A slot's page is `(layer * kv_heads + head) * the pool's slots + slot`.
    mass: Tensor | None  # [kv_heads, slots], summed over the layers


class NativeStack:
    def __init__(
        self, kernels: NativeKernels, layers: Sequence[Layer], heads: tuple[int, int], turns: Tensor, epsilon: float
    ) -> None:
        """`heads` counts those of the queries, then those of the keys. The structures are in native/layers.cpp."""
        self._call, self._epsilon, self._kept = kernels.library.evoke_layers, epsilon, (layers, turns)
        self._pages_per_slot, hidden = len(layers) * heads[1], len(layers[0].mlp_norm)
        self._shape = torch.tensor([len(layers), hidden, *heads, turns.shape[1], address(turns), len(turns)])
        self._layers = torch.tensor([_fields(layer) for layer in layers])

    def __call__(self, x: Tensor, positions: Tensor, pool: Tensor, views: Sequence[SlotView]) -> Tensor:
        """Overwrites x [rows, hidden]. Returns the last row of each view that wants its output."""
        described = torch.tensor(
            [
                [each.rows, each.wants_output, len(each.slots), address(each.slots, torch.int32), address(each.mass)]
                for each in views
            ]
        )
        if not len(x) == len(positions) == sum(each.rows for each in views) or not self._call(
            self._shape.data_ptr(), self._layers.data_ptr(), self._epsilon, address(x), address(positions, torch.int32),
            len(x), described.data_ptr(), len(views), address(pool, pool.dtype), len(pool) // self._pages_per_slot,
            DTYPE_CODES[pool.dtype],
        ):  # fmt: skip
            raise IndexError("a row, slot or position is out of range")
        return x[: sum(each.wants_output for each in views)]


def _fields(layer: Layer) -> list[int]:
    norms = (layer.attention_norm, *(layer.head_norms or (None, None)), layer.mlp_norm)
    weights = (field for each in (layer.qkv, layer.output, layer.gate_up, layer.down) for field in _weight(each))
    return [*map(address, norms), layer.window or NO_WINDOW, *weights]


def _weight(linear: Linear) -> tuple[int, ...]:
    assert isinstance(linear, NativeLinear)
    panels = linear.panels
    return (
        panels.data_ptr(),
        DTYPE_CODES[panels.dtype],
        linear.inputs,
        linear.outputs,
        linear.may_round,
        address(linear.bias),
    )
