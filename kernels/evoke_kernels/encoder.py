"""Runs the layers of a BERT encoder on the native kernels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from evoke_kernels.interface import Linear
from evoke_kernels.native import NativeKernels, NativeLinear, address

LayerNorm = tuple[Tensor, Tensor]  # its weight and its bias


@dataclass(frozen=True)
class EncoderLayer:
    qkv: Linear
    output: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    mlp_norm: LayerNorm


@dataclass
class NativeEncoder:
    """Only one thread at a time may call it."""

    kernels: NativeKernels
    input_norm: LayerNorm
    layers: Sequence[EncoderLayer]
    heads: int
    epsilon: float
    _scratch: Tensor = field(default_factory=lambda: torch.empty(0), init=False)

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
            projected = self._widened(layer.qkv, x)
            library.evoke_attend_texts(
                address(projected), starts.data_ptr(), len(lengths), self.heads, dim, address(mixed)
            )
            x = layer.output(mixed, x)
            self._normalise(x, layer.attention_norm)
            inner = self._widened(layer.up, x)
            library.evoke_gelu(address(inner), *inner.shape)
            x = layer.down(inner, x)
            self._normalise(x, layer.mlp_norm)
        return x

    def _widened(self, linear: Linear, x: Tensor) -> Tensor:
        """The product is valid until the next. New memory for each would cost a tenth of the time in page faults."""
        assert isinstance(linear, NativeLinear)
        size = len(x) * linear.outputs
        if len(self._scratch) < size:
            self._scratch = torch.empty(2 * size)
        out = self._scratch[:size].view(len(x), linear.outputs)
        linear.bind(x, out)()
        return out

    def _normalise(self, x: Tensor, norm: LayerNorm) -> None:
        self.kernels.library.evoke_layer_norm(address(x), *x.shape, *map(address, norm), self.epsilon)
