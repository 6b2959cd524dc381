"""What every set of kernels offers."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class PageTable:
    """One layer's working set. Each KV head has its own pages, and each slot its own position."""

    pages: Tensor  # [kv_heads, slots] int32, indices into the pool
    positions: Tensor  # [kv_heads, slots] int32, ascending along each head


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`, for x of [tokens, inputs]."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: tuple[Tensor, Tensor] | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    window: int | None


class Kernels(Protocol):
    """The decoder's arithmetic.

    `pool` is [pages, 2, head_dim]: a page is one token's key and value in one layer and KV head. Keys are kept
    unrotated. `turns` is [positions, head_dim] float32: each position's RoPE cosines, then its sines.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    capturable: bool  # in a CUDA graph, with a table for each token of a batch

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The width in which `linear` keeps weights that a checkpoint stores as `stored`."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Copies weight [outputs, inputs] into the form that these kernels multiply fastest."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last dimension."""

    def swiglu(self, x: Tensor) -> Tensor:
        """`silu(gate) * up`, for x of [tokens, gate then up]."""

    def rope(self, x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        """Rotates x [tokens, heads, head_dim] to positions [tokens]."""

    def write(self, pool: Tensor, pages: Tensor, keys: Tensor, values: Tensor) -> None:
        """Fills pages [kv_heads, tokens] from keys and values [tokens, kv_heads, head_dim]."""

    def attend(
        self,
        queries: Tensor,
        positions: Tensor,
        pool: Tensor,
        table: PageTable,
        turns: Tensor,
        window: int | None = None,
        mass: Tensor | None = None,
        peak: bool = False,
    ) -> Tensor:
        """Causal attention of rotated queries [tokens, heads, head_dim] at ascending positions [tokens].

        A query sees the last `window` positions up to its own. Returns [tokens, heads * head_dim], and adds to
        mass [kv_heads, slots] the probability that each slot got from all its queries, or with `peak` the highest.
        """

    def pack(self, pool: Tensor, pages: Tensor, bits: int) -> Tensor:
        """The bytes of pages [rows, tokens], quantized to 8 or 4 bits a number, or with 0 as they are."""

    def unpack(self, pool: Tensor, pages: Tensor, payload: Tensor, bits: int) -> None:
        """Fills the pages from what `pack` gave."""
