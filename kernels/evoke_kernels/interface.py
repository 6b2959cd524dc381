"""The interface that the native, Triton and reference kernels implement."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class PageTable:
    """One layer's page table for a sequence. Each KV head has its own pages, and each slot has its own position."""

    pages: Tensor  # [kv_heads, slots] int32, indices into the pool
    positions: Tensor  # [kv_heads, slots] int32, strictly ascending along each head
    ends_with_queries: bool = False  # a promise that the queries are its last slots, and that positions have no gaps
    # [kv_heads] int32, added to each head's `pages`. Only a batch's table has it, so that all layers share the rest.
    first_pages: Tensor | None = None


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`, for x of [..., inputs]."""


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
    """The operations of the decoder's forward pass.

    `pool` is [pages, 2, head_dim]: a page is one token's key and value in one layer and KV head. Keys are stored
    before RoPE. `turns` is the RoPE table, [positions, head_dim] float32: each position's cosines, then its sines.
    """

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    capturable: bool  # whether a CUDA graph can capture them, with one page table per token of a batch

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which `linear` keeps weights whose checkpoint dtype is `stored`."""

    def linear(self, weight: Tensor, bias: Tensor | None, bits: int = 0) -> Linear:
        """Builds a linear layer. It copies weight [outputs, inputs] into the layout that is fastest here.

        `bits` is 8 or 4 to quantize it, which needs a multiple of 32 inputs. Other weights stay as they are.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last dimension."""

    def swiglu(self, x: Tensor) -> Tensor:
        """`silu(gate) * up`, for x of [tokens, gate then up]."""

    def rope(self, x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        """Applies RoPE to x [tokens, heads, head_dim] at positions [tokens]."""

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
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of rotated queries [tokens, heads, head_dim] at ascending positions [tokens].

        A query sees the last `window` positions up to its own. Returns [tokens, heads * head_dim]. It adds each slot's
        attention weights from all queries to mass [kv_heads, slots]; with `peak`, it keeps the highest weight instead.
        With `soft_cap`, each score becomes `soft_cap * tanh(score / soft_cap)`. `sinks` is [heads] float32: a learned
        score that joins each head's softmax, and has no value.
        """

    def pack(self, pool: Tensor, pages: Tensor, bits: int, out: Tensor | None = None) -> Tensor:
        """Serialises pages [rows, tokens] to bytes. `bits` is 8 or 4 to quantize them, or 0 to copy them exactly."""

    def unpack(self, pool: Tensor, pages: Tensor, payload: Tensor, bits: int) -> None:
        """Fills the pages from a payload that `pack` returned."""
