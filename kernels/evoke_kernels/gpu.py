"""The CUDA kernels: Triton for everything that touches KV pages, and torch for matmuls, norms and plain prefill."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.weak import WeakTensorKeyDictionary

from evoke_kernels import triton_attention, triton_pages
from evoke_kernels.interface import PageTable
from evoke_kernels.packing import payload_for, sections
from evoke_kernels.reference import ReferenceKernels

_DOT_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# A few queries cannot fill a GPU, so their context is split across programs (split-KV).
_MOST_SPLITS = 32  # `merge` keeps them all in registers
_FEW_ROWS = 16
_COPIED_PAGES = 16
_ropes = WeakTensorKeyDictionary()  # by RoPE table


class TritonKernels(ReferenceKernels):
    """Unlike the native kernels, these do not check indices, because that would synchronise with the device."""

    capturable = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, "triton")

    def swiglu(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), width := x.shape[1] // 2)
        triton_pages.swiglu[len(x), triton.cdiv(width, 1024)](x, out, width, 1024)
        return out

    def rope(self, x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        triton_pages.rope[x.shape[:2]](x, positions, turns, out, x.stride(0), *_widths(x), num_warps=1)
        return out

    def write(self, pool: Tensor, pages: Tensor, keys: Tensor, values: Tensor) -> None:
        strides = keys.stride(0), values.stride(0)
        triton_pages.write[keys.shape[:2]](pool, pages, keys, values, *strides, *_widths(pool), num_warps=1)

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
        tokens, heads, dim = queries.shape
        pages, key_positions = (each if each.dim() == 3 else each[None] for each in (table.pages, table.positions))
        batch, kv_heads, slots = pages.shape
        rows = tokens // batch * heads // kv_heads
        few = rows <= _FEW_ROWS
        is_plain = mass is None and sinks is None and not soft_cap and (window or slots) >= slots
        if table.ends_with_queries and is_plain and not few:
            return _fused_attention(queries, pool, table, turns)
        splits = min(triton.cdiv(slots, triton_attention.SPLIT_SLOTS.value), _MOST_SPLITS) if few else 1
        side, stages = _tiling(queries)
        tile = (_FEW_ROWS if few else side, side)  # query rows, KV slots
        outputs, totals = queries.new_empty(tokens, heads * dim), turns.new_empty(tokens * heads)
        parts = (outputs, totals)
        if splits > 1:
            parts = (turns.new_empty(tokens * heads, splits, dim), turns.new_empty(tokens * heads, splits))
        inputs = (queries, positions, pool, pages, table.first_pages, key_positions, _rope_of(turns))
        sizes = (rows, slots, *pages.stride()[:2], *key_positions.stride()[:2], window or 1 << 30)
        fixed = (kv_heads, heads // kv_heads, *_widths(pool), _DOT_TYPES[queries.dtype], *tile, float(soft_cap))
        triton_attention.attend[triton.cdiv(rows, tile[0]), batch * kv_heads, splits](
            *inputs, *parts, *sizes, *fixed, num_stages=stages, num_warps=8
        )
        if splits > 1:
            triton_attention.merge[tokens * heads,](*parts, outputs, totals, splits, *_widths(pool), _MOST_SPLITS)
        if sinks is not None:
            by_head = totals.view(tokens, heads)
            outputs.view(tokens, heads, dim).mul_((by_head - sinks).sigmoid()[..., None])
            totals = by_head.logaddexp(sinks).flatten()
        if mass is not None:
            tiles = triton.cdiv(slots, tile[1])
            triton_attention.gather_mass[min(tiles, _MOST_SPLITS) if few else tiles, batch * kv_heads](
                *inputs, mass, totals, *sizes, *fixed, peak, num_stages=stages
            )
        return outputs

    def pack(self, pool: Tensor, pages: Tensor, bits: int, out: Tensor | None = None) -> Tensor:
        self._convert(pool, pages, bits, payload := payload_for(pool, pages, bits, out), unpacking=False)
        return payload

    def unpack(self, pool: Tensor, pages: Tensor, payload: Tensor, bits: int) -> None:
        payload = payload_for(pool, pages, bits, payload)
        self._convert(pool, pages, bits, payload.clone() if payload.data_ptr() % 4 else payload, unpacking=True)

    def _convert(self, pool: Tensor, pages: Tensor, bits: int, payload: Tensor, unpacking: bool) -> None:
        rows, tokens = pages.shape
        if bits:
            padded_tokens = max(triton.next_power_of_2(tokens), 64)
            triton_pages.convert[rows,](
                pool, pages, *sections(payload, pages, pool), tokens, *_widths(pool), padded_tokens, bits, unpacking,
                num_warps=16,
            )  # fmt: skip
        else:
            triton_pages.copy[triton.cdiv(rows * tokens, _COPIED_PAGES),](
                pool, pages, payload.view(pool.dtype), rows * tokens, *_widths(pool), _COPIED_PAGES, unpacking
            )


def _fused_attention(queries: Tensor, pool: Tensor, table: PageTable, turns: Tensor) -> Tensor:
    """Rotates each key once, into a scratch copy, so that torch's fused attention can run.

    FlashAttention needs 16 bits and sm_80. Elsewhere, as on a T4, torch's other fused kernel runs, but only without
    `enable_gqa`. So each KV head is a batch, whose keys are broadcast to its query heads.
    """
    kv_heads, slots = table.pages.shape
    keys, values = queries.new_empty(2, kv_heads, 1, slots, queries.shape[2])
    strides = table.pages.stride(0), table.positions.stride(0)
    triton_attention.gather_rotated[triton.cdiv(slots, _COPIED_PAGES), kv_heads](
        pool, table.pages, table.positions, _rope_of(turns), keys, values, slots, *strides, *_widths(pool),
        _COPIED_PAGES,
    )  # fmt: skip
    grouped = queries.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)  # [kv_heads, group, tokens, head_dim]
    shape = (-1, grouped.shape[1], -1, -1)
    mask = causal_lower_right(len(queries), slots)
    mixed = functional.scaled_dot_product_attention(grouped, keys.expand(shape), values.expand(shape), mask)
    return mixed.permute(2, 0, 1, 3).reshape(len(queries), -1)


def _tiling(queries: Tensor) -> tuple[int, int]:
    """Returns a tile's side, and how many tiles are loaded at once. They must fit in registers and in shared memory.

    Triton uses tensor cores only from sm_80 on. Before that, a 16-bit number takes as much room as a float32.
    """
    number_bytes = queries.itemsize if _capability(queries.device) >= 80 else 4
    head_bytes = number_bytes * queries.shape[2]
    if head_bytes <= 256:
        return 64, 2
    if head_bytes <= 512:
        return 32, 2
    return 16, 2 if head_bytes <= 1024 else 1


@functools.cache
def _capability(device: torch.device) -> int:
    """Triton's interpreter, on a CPU, gets the tiles of sm_80."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)
    return 10 * major + minor


def _rope_of(turns: Tensor) -> Tensor:
    """Reads the frequencies and scales off a RoPE table, once.

    Position 1 gives each frequency roughly. A far power of two, whose angle was not rounded, refines it.
    """
    if turns not in _ropes:
        far = 1 << max((len(turns) - 1).bit_length() - 1, 0)
        cos, sin = turns[[0, 1 % len(turns), far % len(turns)]].double().chunk(2, dim=1)
        _, near_angle, far_angle = sin.atan2(cos)
        far_angle = far_angle + math.tau * ((near_angle * far - far_angle) / math.tau).round()
        _ropes[turns] = torch.cat((far_angle / far, cos[0])).float()
    rope: Tensor = _ropes[turns]
    return rope


def _widths(x: Tensor) -> tuple[int, int]:
    """Returns head_dim, and the tile width for half of it: a power of two, at least 16."""
    return x.shape[-1], max(triton.next_power_of_2(x.shape[-1] // 2), 16)
