"""The SIMD, multi-threaded CPU kernels. Activations are float32; weights and KV keep their stored dtype."""

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from evoke_kernels import libraries
from evoke_kernels.interface import Linear, PageTable
from evoke_kernels.packing import payload_for
from evoke_kernels.quantization import can_quantize, quantize

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_QUANTIZED_CODES = {8: 3, 4: 4}  # by bits
NO_WINDOW = 1 << 40


@dataclass(frozen=True)
class NativeLinear:
    library: ctypes.CDLL
    panels: Tensor
    dtype_code: int
    inputs: int
    outputs: int
    may_round: bool
    bias: Tensor | None

    @functools.cached_property
    def _weights(self) -> tuple[int, ...]:
        return self.inputs, self.panels.data_ptr(), self.dtype_code, self.outputs, self.may_round, address(self.bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        *leading, depth = x.shape
        if depth != self.inputs or (residual is not None and residual.shape != (*leading, self.outputs)):
            shape = f"{self.outputs} x {self.inputs}"
            raise ValueError(f"a {shape} weight does not fit the input {tuple(x.shape)} or its residual")
        out = torch.empty(*leading, self.outputs)
        self.library.evoke_linear(address(x), math.prod(leading), *self._weights, address(residual), out.data_ptr())
        return out

    def bind(self, x: Tensor, out: Tensor) -> Callable[[], object]:
        """A call that multiplies what x then holds into `out`. The caller keeps both alive, and checks their shapes."""
        rows = x.numel() // self.inputs
        return functools.partial(self.library.evoke_linear, address(x), rows, *self._weights, 0, address(out))


class NativeKernels:
    device = torch.device("cpu")
    activation_dtype = torch.float32
    capturable = False

    def __init__(self, build: str, dtype: torch.dtype) -> None:
        self.name = f"native {build}"
        self._dtype = dtype
        self.library = libraries.load(build)
        self.library.evoke_use_threads(torch.get_num_threads())

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        # Converting to float32 is exact, so float32 arithmetic can read 16-bit weights at half the memory traffic.
        return stored if self._dtype == torch.float32 and stored in DTYPE_CODES else self._dtype

    def linear(self, weight: Tensor, bias: Tensor | None, bits: int = 0) -> Linear:
        (outputs, inputs), width = weight.shape, self.library.evoke_panel_columns()
        offset = None if bias is None else bias.to(torch.float32, copy=True)
        if can_quantize(weight, bits):
            words, scales = quantize(functional.pad(weight, (0, 0, 0, -outputs % width)), bits)
            by_panel = (each.unflatten(0, (-1, width)).movedim(1, -1).flatten(2) for each in (scales[..., None], words))
            panels = torch.cat([each.contiguous().view(torch.uint8) for each in by_panel], dim=2)
            may_round = self._dtype != torch.float32
            return NativeLinear(self.library, panels, _QUANTIZED_CODES[bits], inputs, outputs, may_round, offset)
        dtype = self.weight_dtype(weight.dtype)
        weight = weight.to(dtype)
        if dtype == torch.bfloat16 and inputs % 2:  # bfloat16 is packed in pairs
            weight = weight.float()
        padded = functional.pad(weight, (0, 0, 0, -outputs % width)) if outputs % width else weight.contiguous()
        units = padded.view(torch.int32) if weight.dtype == torch.bfloat16 else padded
        panels = units.unflatten(0, (-1, width)).mT.clone(memory_format=torch.contiguous_format).view(weight.dtype)
        may_round = self._dtype == torch.bfloat16
        return NativeLinear(self.library, panels, DTYPE_CODES[panels.dtype], inputs, outputs, may_round, offset)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        out, width = torch.empty_like(x), weight.shape[0]
        self.library.evoke_rms_norm(address(x), x.numel() // width, width, address(weight), epsilon, out.data_ptr())
        return out

    def bind_rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> Callable[[], object]:
        """As `NativeLinear.bind`."""
        sizes = x.numel() // len(weight), len(weight)
        return functools.partial(
            self.library.evoke_rms_norm, address(x), *sizes, address(weight), epsilon, address(out)
        )

    def swiglu(self, x: Tensor) -> Tensor:
        rows, both = x.shape
        out = torch.empty(rows, both // 2)
        self.library.evoke_swiglu(address(x), rows, both // 2, out.data_ptr())
        return out

    def rope(self, x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        rows, heads, dim = x.shape
        out = torch.empty(rows, heads, dim)
        done = self.library.evoke_rope(
            _rows(x), rows, x.stride(0), heads, dim, address(positions, torch.int32), address(turns), turns.shape[0],
            out.data_ptr(),
        )  # fmt: skip
        if not done:
            raise IndexError(f"a position is outside the {turns.shape[0]} that RoPE was prepared for")
        return out

    def write(self, pool: Tensor, pages: Tensor, keys: Tensor, values: Tensor) -> None:
        rows, heads, dim = keys.shape
        done = self.library.evoke_write(
            _rows(keys), keys.stride(0), _rows(values), values.stride(0), rows, heads, dim,
            address(pages, torch.int32), address(pool, pool.dtype), pool.shape[0], DTYPE_CODES[pool.dtype],
        )  # fmt: skip
        if not done:
            raise IndexError(f"a page is outside the pool of {pool.shape[0]}")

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
        tokens, heads, dim = queries.shape
        kv_heads, slots = table.pages.shape
        out = torch.empty(tokens, heads * dim)
        done = self.library.evoke_attend(
            address(queries), address(positions, torch.int32), tokens, kv_heads, heads // kv_heads, dim,
            address(pool, pool.dtype), pool.shape[0], DTYPE_CODES[pool.dtype],
            _rows(table.pages, torch.int32), table.pages.stride(0),
            _rows(table.positions, torch.int32), table.positions.stride(0), slots,
            address(turns), turns.shape[0], window or NO_WINDOW, soft_cap,
            None if mass is None else _rows(mass), 0 if mass is None else mass.stride(0), peak, out.data_ptr(),
            address(sinks),
        )  # fmt: skip
        if not done:
            raise IndexError(f"a page is outside the pool of {pool.shape[0]}, or a position past {turns.shape[0]}")
        return out

    def pack(self, pool: Tensor, pages: Tensor, bits: int, out: Tensor | None = None) -> Tensor:
        self._convert(pool, pages, bits, payload := payload_for(pool, pages, bits, out), unpacking=False)
        return payload

    def unpack(self, pool: Tensor, pages: Tensor, payload: Tensor, bits: int) -> None:
        self._convert(pool, pages, bits, payload_for(pool, pages, bits, payload), unpacking=True)

    def _convert(self, pool: Tensor, pages: Tensor, bits: int, payload: Tensor, unpacking: bool) -> None:
        done = self.library.evoke_convert(
            address(pool, pool.dtype), pool.shape[0], DTYPE_CODES[pool.dtype], address(pages, torch.int32),
            *pages.shape, pool.shape[2], bits, address(payload, torch.uint8), unpacking,
        )  # fmt: skip
        if not done:
            raise IndexError(f"a page is outside the pool of {pool.shape[0]}")


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} tensor, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


def _rows(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """Returns the address of a tensor whose rows are each contiguous. The stride between rows may be anything."""
    shape, strides = tensor.shape, tensor.stride()
    dense = (strides[-1] == 1 or shape[-1] == 1) and (len(shape) == 2 or strides[1] == shape[2] or shape[1] == 1)
    if tensor.dtype is not dtype or not dense:
        raise ValueError(f"expected dense rows of {dtype}, got {tensor.dtype} with strides {strides}")
    return tensor.data_ptr()
