"""Runs the layers of a BERT encoder on the native kernels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from evoke_kernels.interface import Linear
from evoke_kernels.native import NativeKernels, address

LayerNorm = tuple[Tensor, Tensor]  # its weight and its bias


@dataclass(frozen=True)
class EncoderLayer:
    qkv: Linear
    output: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    mlp_norm: LayerNorm


@dataclass(frozen=True)
class NativeEncoder:
    kernels: NativeKernels
    input_norm: LayerNorm
    layers: Sequence[EncoderLayer]
    heads: int
    epsilon: float

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Overwrites x [tokens, hidden], which has texts of these lengths one after another. Returns their states."""
        if sum(lengths) != len(x):
            raise ValueError(f"the texts have {sum(lengths)} tokens, but there are {len(x)} rows")
        library = self.kernels.library
        starts = torch.tensor([0, *itertools.accumulate(lengths)])
        dim = x.shape[1] // self.heads
        mixed = torch.empty_like(x)
        self._normalise(x, self.input_norm)
        for layer in self.layers:
            projected = layer.qkv(x)
            library.evoke_attend_texts(
                address(projected), starts.data_ptr(), len(lengths), self.heads, dim, address(mixed)
            )
            x = layer.output(mixed, x)
            self._normalise(x, layer.attention_norm)
            inner = layer.up(x)
            library.evoke_gelu(address(inner), *inner.shape)
            x = layer.down(inner, x)
            self._normalise(x, layer.mlp_norm)
        return x

    def _normalise(self, x: Tensor, norm: LayerNorm) -> None:
        self.kernels.library.evoke_layer_norm(address(x), *x.shape, *map(address, norm), self.epsilon)
