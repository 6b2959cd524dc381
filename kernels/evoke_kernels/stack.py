"""Runs all decoder layers in one native call, for sequences whose layers and heads all hold the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evoke_kernels.interface import Layer, Linear
from evoke_kernels.native import DTYPE_CODES, NO_WINDOW, NativeKernels, NativeLinear, address


class SlotView(NamedTuple):
    """One sequence in a batch: how many new rows it has, and the slots that they attend to."""

    rows: int
    wants_output: bool
    slots: Tensor  # [slots] int32. A slot's page is `(layer * kv_heads + head) * the pool's slots + slot`.
    mass: Tensor | None  # [kv_heads, slots], summed over the layers


class NativeStack:
    def __init__(
        self, kernels: NativeKernels, layers: Sequence[Layer], heads: tuple[int, int], turns: Tensor, epsilon: float
    ) -> None:
        """`heads` is (query heads, KV heads). The tensors built here match the structs in native/layers.cpp."""
        self._call, self._epsilon, self._keep_alive = kernels.library.evoke_layers, epsilon, (layers, turns)
        self._pages_per_slot, hidden = len(layers) * heads[1], len(layers[0].mlp_norm)
        self._shape = torch.tensor([len(layers), hidden, *heads, turns.shape[1], address(turns), len(turns)])
        self._layers = torch.tensor([_layer_struct(layer) for layer in layers])

    def __call__(self, x: Tensor, positions: Tensor, pool: Tensor, views: Sequence[SlotView]) -> Tensor:
        """Overwrites x [rows, hidden]. Returns the last row of each view that has `wants_output`."""
        fields = [(v.rows, v.wants_output, len(v.slots), address(v.slots, torch.int32), address(v.mass)) for v in views]
        view_structs = torch.tensor(fields)
        if not len(x) == len(positions) == sum(each.rows for each in views) or not self._call(
            self._shape.data_ptr(), self._layers.data_ptr(), self._epsilon, address(x), address(positions, torch.int32),
            len(x), view_structs.data_ptr(), len(views), address(pool, pool.dtype), len(pool) // self._pages_per_slot,
            DTYPE_CODES[pool.dtype],
        ):  # fmt: skip
            raise IndexError("a row, slot or position is out of range")
        return x[: sum(each.wants_output for each in views)]


def _layer_struct(layer: Layer) -> list[int]:
    norms = (layer.attention_norm, *(layer.head_norms or (None, None)), layer.mlp_norm)
    weights = (field for each in (layer.qkv, layer.output, layer.gate_up, layer.down) for field in _weight_struct(each))
    return [*map(address, norms), layer.window or NO_WINDOW, *weights]


def _weight_struct(linear: Linear) -> tuple[int, ...]:
    assert isinstance(linear, NativeLinear)
    sizes = linear.inputs, linear.outputs
    return linear.panels.data_ptr(), linear.dtype_code, *sizes, linear.may_round, address(linear.bias)
