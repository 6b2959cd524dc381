"""The layout of a packed block's payload, which all kernels share. docs/formats.md describes it."""

import torch
from torch import Tensor

# A quantization step (scale) is stored in one byte: a float32's exponent and top three mantissa bits, minus this bias.
LEAST_STEP = (127 - 20) * 8  # the smallest step is 2 ** -20


def packed_bytes(rows: int, tokens: int, dim: int, dtype: torch.dtype, bits: int) -> int:
    if not bits:
        return rows * tokens * 2 * dim * dtype.itemsize
    return rows * ((dim + tokens) * (dtype.itemsize + 1) + tokens * dim * bits // 4)


def payload_for(pool: Tensor, pages: Tensor, bits: int, given: Tensor | None = None) -> Tensor:
    """Allocates a payload for these pages, or checks the size of the given one and returns it."""
    size = packed_bytes(pages.shape[0], pages.shape[1], pool.shape[2], pool.dtype, bits)
    if given is None:
        return torch.empty(size, dtype=torch.uint8, device=pool.device)
    if given.shape != (size,):
        raise ValueError(f"these pages take {size} bytes, not {tuple(given.shape)}")
    return given


def sections(payload: Tensor, pages: Tensor, pool: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Splits a payload into minimums and steps, each [rows, dim + tokens], and codes [rows, tokens, bytes]."""
    rows, tokens = pages.shape
    groups = rows * (pool.shape[2] + tokens)
    lows, steps, codes = payload.tensor_split([groups * pool.itemsize, groups * (pool.itemsize + 1)])
    return lows.view(pool.dtype).view(rows, -1), steps.view(rows, -1), codes.view(rows, tokens, -1)
