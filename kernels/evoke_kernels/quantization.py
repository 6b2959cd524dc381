"""Quantizes weights. Each group of a row's weights is a float16 scale times small signed integers."""

import torch
from torch import Tensor

GROUP = 32  # as in native/product.h


def can_quantize(weight: Tensor, bits: int) -> bool:
    return bool(bits) and weight.shape[1] % GROUP == 0


def quantize(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Returns words [outputs, groups, bits] int32, each with 32 / bits codes, the first lowest; and the scales."""
    groups, lowest = weight.float().unflatten(1, (-1, GROUP)), -(1 << bits - 1)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = torch.where(high > -low, high, low) / lowest  # the largest weight gets the one code that has no opposite
    codes = (groups / step).nan_to_num_().round_().clamp_(lowest, -lowest - 1)
    scales = ((groups * codes).sum(-1) / codes.square().sum(-1).clamp_(min=1)).half()  # the best fit for these codes
    small = codes.to(torch.int8)
    packed = small if bits == 8 else (small[..., ::2] & 15) | (small[..., 1::2] << 4)
    return packed.contiguous().view(torch.int32), scales


def dequantize(words: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    codes = words.view(torch.int8)
    if codes.shape[-1] < GROUP:
        codes = torch.stack((codes << 4 >> 4, codes >> 4), dim=-1).flatten(-2)
    return (codes * scales[..., None].float()).to(dtype).flatten(1)
