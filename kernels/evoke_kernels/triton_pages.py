"""Triton kernels that write, gather, scatter and quantize pages, plus SwiGLU and RoPE."""

import triton
import triton.language as tl

from evoke_kernels.packing import LEAST_STEP

_LEAST_STEP = tl.constexpr(LEAST_STEP)


@triton.jit
def swiglu(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + tl.program_id(0) * 2 * WIDTH + column
    gate, up = tl.load(at, column < WIDTH).to(tl.float32), tl.load(at + WIDTH, column < WIDTH).to(tl.float32)
    tl.store(out + tl.program_id(0) * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


@triton.jit(do_not_specialize=["positions"])
def rope(
    x: tl.tensor, positions: tl.tensor, turns: tl.tensor, out: tl.tensor, stride: tl.tensor, DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    token, head, half = tl.program_id(0), tl.program_id(1), tl.arange(0, HALF)
    inside, at = half < DIM // 2, x + token * stride + head * DIM + half
    turn = turns + tl.load(positions + token) * DIM + half
    first, second = tl.load(at, inside).to(tl.float32), tl.load(at + DIM // 2, inside).to(tl.float32)
    cos, sin = tl.load(turn, inside), tl.load(turn + DIM // 2, inside)
    out += (token * tl.num_programs(1) + head) * DIM + half
    tl.store(out, first * cos - second * sin, inside)
    tl.store(out + DIM // 2, second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["pages"])
def write(
    pool: tl.tensor, pages: tl.tensor, keys: tl.tensor, values: tl.tensor, key_stride: tl.tensor,
    value_stride: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    token, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, 2 * HALF)
    page = pool + tl.load(pages + head * tl.num_programs(0) + token).to(tl.int64) * (2 * DIM) + column
    tl.store(page, tl.load(keys + token * key_stride + head * DIM + column, column < DIM), column < DIM)
    tl.store(page + DIM, tl.load(values + token * value_stride + head * DIM + column, column < DIM), column < DIM)


@triton.jit(do_not_specialize=["count"])
def copy(
    pool: tl.tensor, pages: tl.tensor, payload: tl.tensor, count: tl.tensor, DIM: tl.constexpr, HALF: tl.constexpr,
    PAGES: tl.constexpr, UNPACK: tl.constexpr,
) -> None:  # fmt: skip
    """Gathers pages into the payload or, with `UNPACK`, scatters the payload into the pages."""
    index, column = tl.program_id(0) * PAGES + tl.arange(0, PAGES)[:, None], tl.arange(0, 4 * HALF)[None, :]
    inside = (index < count) & (column < 2 * DIM)
    paged = pool + tl.load(pages + index, index < count, 0).to(tl.int64) * (2 * DIM) + column
    flat = payload + index.to(tl.int64) * (2 * DIM) + column
    if UNPACK:
        tl.store(paged, tl.load(flat, inside), inside)
    else:
        tl.store(flat, tl.load(paged, inside), inside)


@triton.jit
def _step(code: tl.tensor) -> tl.tensor:
    return ((code.to(tl.int32) + _LEAST_STEP) << 20).to(tl.float32, bitcast=True)


@triton.jit
def _quantize(
    x: tl.tensor, inside: tl.tensor, lows: tl.tensor, steps: tl.tensor, in_range: tl.tensor, AXIS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the minimum and the step of each group along the axis, and returns the quantized codes."""
    levels: tl.constexpr = 2.0**BITS - 1
    low = tl.min(tl.where(inside, x, 3e38), AXIS, keep_dims=True)
    low = tl.where(in_range, low, 0.0)
    spread = tl.where(in_range, tl.max(tl.where(inside, x, -3e38), AXIS, keep_dims=True), low) - low
    exact = tl.math.div_rn(spread, tl.full(low.shape, levels, tl.float32)).to(tl.int32, bitcast=True)
    code = tl.minimum(tl.maximum(((exact + 0xFFFFF) >> 20) - _LEAST_STEP, 0), 255)
    tl.store(lows, low, in_range)
    tl.store(steps, code, in_range)
    above, step = tl.broadcast(tl.where(inside, x - low, 0.0), _step(code))
    return tl.minimum(tl.math.div_rn(above, step) + 0.5, levels).to(tl.int32)


@triton.jit(do_not_specialize=["lows", "steps", "codes", "tokens"])
def convert(
    pool: tl.tensor, pages: tl.tensor, lows: tl.tensor, steps: tl.tensor, codes: tl.tensor, tokens: tl.tensor,
    DIM: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr, BITS: tl.constexpr, UNPACK: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes one KV head's pages, keys per channel and values per token. With `UNPACK`, it dequantizes them."""
    row, token, channel = tl.program_id(0), tl.arange(0, TOKENS)[:, None], tl.arange(0, 2 * HALF)[None, :]
    inside = (token < tokens) & (channel < DIM)
    page = pool + tl.load(pages + row * tokens + token, token < tokens, 0).to(tl.int64) * (2 * DIM) + channel
    by_channel, by_token = row * (DIM + tokens) + channel, row * (DIM + tokens) + DIM + token
    codes += (row * tokens + token) * (DIM * BITS // 4) + channel
    if UNPACK:
        first = tl.load(codes, inside, 0).to(tl.int32)
        second = tl.load(codes + DIM, inside, 0).to(tl.int32) if BITS == 8 else first >> 4
        low, step = tl.load(lows + by_channel, channel < DIM, 0.0), tl.load(steps + by_channel, channel < DIM, 0)
        tl.store(page, low.to(tl.float32) + (first & ((1 << BITS) - 1)) * _step(step), inside)
        least, by = tl.load(lows + by_token, token < tokens, 0.0), tl.load(steps + by_token, token < tokens, 0)
        tl.store(page + DIM, least.to(tl.float32) + second * _step(by), inside)
    else:
        keys, values = tl.load(page, inside, 0.0).to(tl.float32), tl.load(page + DIM, inside, 0.0).to(tl.float32)
        first = _quantize(keys, inside, lows + by_channel, steps + by_channel, channel < DIM, 0, BITS)
        second = _quantize(values, inside, lows + by_token, steps + by_token, token < tokens, 1, BITS)
        if BITS == 8:
            tl.store(codes + DIM, second, inside)
        else:
            first |= second << 4
        tl.store(codes, first, inside)
