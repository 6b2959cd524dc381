"""The kernels in plain torch. Tests compare the other kernels with these, and they are also the fallback."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from evoke_kernels.interface import Linear, PageTable
from evoke_kernels.packing import LEAST_STEP, payload_for, sections
from evoke_kernels.quantization import can_quantize, dequantize, quantize

# These bound the float32 copies that a call makes.
_WIDENED_WEIGHTS = 1 << 24
_SCORES = 1 << 27


class ReferenceKernels:
    capturable = False

    def __init__(self, device: torch.device, dtype: torch.dtype, name: str = "torch reference") -> None:
        self.name = name
        self.device = device
        # Most CPUs emulate 16-bit arithmetic, which is many times slower than float32.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        self._dtype = dtype

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return self.activation_dtype

    def linear(self, weight: Tensor, bias: Tensor | None, bits: int = 0) -> Linear:
        """A quantized weight is widened at every call, a few rows at a time, which saves memory and costs time."""
        dtype = self.activation_dtype
        offset = None if bias is None else bias.to(self.device, dtype)
        if can_quantize(weight, bits):
            rows = max(_WIDENED_WEIGHTS // weight.shape[1], 1)
            pieces = [quantize(piece.to(self.device), bits) for piece in weight.split(rows)]
            product_of = functools.partial(_quantized_product, pieces, offset)
        else:
            kept = weight.to(self._dtype).to(self.device, dtype)
            product_of = functools.partial(functional.linear, weight=kept, bias=offset)

        def multiply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            product = product_of(x)
            return product if residual is None else product.add_(residual)

        return multiply

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, epsilon)

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rope(self, x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        return _rotate(x, turns[positions][:, None]).to(x.dtype)

    def write(self, pool: Tensor, pages: Tensor, keys: Tensor, values: Tensor) -> None:
        pool[pages.T] = torch.stack((keys, values), dim=2).to(pool.dtype)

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
        """Also accepts tables and mass of [tokens, kv_heads, slots], for a batch with one sequence per token."""
        pages, key_positions = table.pages, table.positions
        most_tokens = max(_SCORES // (queries.shape[1] * pages.shape[-1]), 1)
        if pages.dim() == 2 and len(queries) > most_tokens:
            parts = zip(queries.split(most_tokens), positions.split(most_tokens), strict=True)
            rest = pool, table, turns, window, mass, peak, soft_cap, sinks
            return torch.cat([ReferenceKernels.attend(self, part, at, *rest) for part, at in parts])
        if table.first_pages is not None:
            pages = pages + table.first_pages[:, None]
        if pages.dim() == 3:  # slots after a row's token may hold NaN, or lie beyond `turns`, so they are not read
            used = key_positions <= positions[:, None, None]
            found, turns = pool[pages.where(used, pages[..., :1])], turns[key_positions * used]
        else:
            found, turns = pool[pages][None], turns[key_positions]
        batch, kv_heads, slots, _, dim = found.shape
        keys, values = found.unbind(3)  # each [batch, kv_heads, slots, dim]
        tokens = len(queries) // batch  # in each sequence
        grouped = queries.unflatten(0, (batch, tokens)).transpose(1, 2).reshape(batch, kv_heads, -1, dim)
        rotated = _rotate(keys, turns).to(queries.dtype).float()  # rounded, as in transformers
        scores = (grouped.float() * dim**-0.5 @ rotated.mT).view(batch, kv_heads, -1, tokens, slots)
        scores = scores.div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else scores
        age = positions.view(batch, 1, 1, tokens, 1) - key_positions[..., None, None, :]
        hidden = age < 0 if window is None else (age < 0) | (age >= window)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1)
        if sinks is not None:
            weights *= (scores.logsumexp(dim=-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1)).sigmoid()
        weights = weights.view(batch, kv_heads, -1, slots)
        if mass is not None:
            gained = (weights.amax(dim=2) if peak else weights.sum(dim=2)).view(mass.shape)
            mass.copy_(mass.maximum(gained) if peak else mass + gained)
        mixed: Tensor = weights.to(queries.dtype) @ values.to(queries.dtype)
        return mixed.view(batch, -1, tokens, dim).transpose(1, 2).reshape(len(queries), -1)

    def pack(self, pool: Tensor, pages: Tensor, bits: int, out: Tensor | None = None) -> Tensor:
        payload = payload_for(pool, pages, bits, out)
        if not bits:
            return payload.copy_(pool[pages].view(torch.uint8).flatten())
        keys, values = pool[pages].float().unbind(2)  # each [rows, tokens, dim]
        lows, steps, codes = sections(payload, pages, pool)
        low, high = (torch.cat((extreme(keys, 1), extreme(values, 2)), 1) for extreme in (torch.amin, torch.amax))
        levels = low.new_tensor(2**bits - 1)
        lows.copy_(low)
        steps.copy_((((((high - low) / levels).view(torch.int32) + 0xFFFFF) >> 20) - LEAST_STEP).clamp(0, 255))
        keys, values = (
            ((x - low) / step + 0.5).fmin(levels).to(torch.uint8)
            for x, (low, step) in zip((keys, values), _scales(lows, steps, pool.shape[2]), strict=True)
        )
        codes.copy_(torch.cat((keys, values), 2) if bits == 8 else keys | values << 4)
        return payload

    def unpack(self, pool: Tensor, pages: Tensor, payload: Tensor, bits: int) -> None:
        payload = payload_for(pool, pages, bits, payload).clone()  # the copy is aligned, and the original may not be
        if not bits:
            pool[pages] = payload.view(pool.dtype).view(*pages.shape, *pool.shape[1:])
            return
        lows, steps, codes = sections(payload, pages, pool)
        halves = codes.chunk(2, 2) if bits == 8 else (codes & 15, codes >> 4)
        sides = zip(halves, _scales(lows, steps, pool.shape[2]), strict=True)
        pool[pages] = torch.stack([low + side * step for side, (low, step) in sides], 2).to(pool.dtype)


def _quantized_product(pieces: list[tuple[Tensor, Tensor]], bias: Tensor | None, x: Tensor) -> Tensor:
    product = torch.cat([functional.linear(x, dequantize(*piece, x.dtype)) for piece in pieces], dim=-1)
    return product if bias is None else product.add_(bias)


def _scales(lows: Tensor, steps: Tensor, dim: int) -> list[tuple[Tensor, Tensor]]:
    """Returns (minimum, step) for the keys, per channel, and for the values, per token."""
    low, step = lows.float(), ((steps.int() + LEAST_STEP) << 20).view(torch.float32)
    return [(low[:, None, :dim], step[:, None, :dim]), (low[:, dim:, None], step[:, dim:, None])]


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = turns.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
