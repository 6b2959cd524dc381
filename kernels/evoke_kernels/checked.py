"""A GPU's fast kernels, which have to agree with the reference before they are trusted."""

import subprocess
from collections.abc import Callable

import torch
from torch import Tensor

from evoke_kernels.interface import Kernels, PageTable
from evoke_kernels.packing import payload_for
from evoke_kernels.reference import ReferenceKernels

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.01, torch.bfloat16: 0.05}  # for one call


class CheckedKernels(ReferenceKernels):
    """While `is_checking`, each call runs both kernels on the same input, and gives the reference's result.

    If a fast kernel differs or raises, the reference replaces its whole path from then on. The path `restore` is `pack`
    and `unpack`, and `attention` is all the others. The fast kernels must keep weights as the reference does.
    """

    def __init__(self, fast: Kernels, dtype: torch.dtype) -> None:
        super().__init__(fast.device, dtype, fast.name)
        self.capturable = fast.capturable
        self.is_checking = True
        self.disabled: dict[str, str] = {}  # the reasons, by path
        self._fast = fast
        self._reference = ReferenceKernels(fast.device, dtype)
        self._tolerance = _TOLERANCES[dtype]

    def disable(self, path: str, reason: str) -> None:
        self.disabled[path] = reason
        if path == "attention":
            self.name = self._reference.name
            self.capturable = False

    def swiglu(self, x: Tensor) -> Tensor:
        return self._call("attention", "swiglu", lambda kernels: [kernels.swiglu(x)])[0]

    def rope(self, x: Tensor, positions: Tensor, turns: Tensor) -> Tensor:
        return self._call("attention", "rope", lambda kernels: [kernels.rope(x, positions, turns)])[0]

    def write(self, pool: Tensor, pages: Tensor, keys: Tensor, values: Tensor) -> None:
        self._fill("attention", "write", pool, pages, lambda kernels: kernels.write(pool, pages, keys, values))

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
        def attend(kernels: Kernels, mass: Tensor | None) -> Tensor:
            return kernels.attend(queries, positions, pool, table, turns, window, mass, peak, soft_cap, sinks)

        if mass is None or not self.is_checking:
            return self._call("attention", "attend", lambda kernels: [attend(kernels, mass)])[0]

        def with_own_mass(kernels: Kernels) -> list[Tensor]:
            own = mass.clone()
            return [attend(kernels, own), own]

        mixed, gathered = self._call("attention", "attend", with_own_mass)
        mass.copy_(gathered)
        return mixed

    def pack(self, pool: Tensor, pages: Tensor, bits: int, out: Tensor | None = None) -> Tensor:
        if not self.is_checking:
            return self._trusted("restore").pack(pool, pages, bits, out)
        (payload,) = self._call("restore", "pack", lambda kernels: [kernels.pack(pool, pages, bits)])
        return payload_for(pool, pages, bits, out).copy_(payload)

    def unpack(self, pool: Tensor, pages: Tensor, payload: Tensor, bits: int) -> None:
        self._fill("restore", "unpack", pool, pages, lambda kernels: kernels.unpack(pool, pages, payload, bits))

    def _trusted(self, path: str) -> Kernels:
        return self._reference if path in self.disabled else self._fast

    def _fill(self, path: str, kernel: str, pool: Tensor, pages: Tensor, fill: Callable[[Kernels], None]) -> None:
        if not self.is_checking:
            return fill(self._trusted(path))

        def filled(kernels: Kernels) -> list[Tensor]:
            pool[pages] = 0  # the pages may hold the right values already
            fill(kernels)
            return [pool[pages]]

        self._call(path, kernel, filled)

    def _call(self, path: str, kernel: str, run: Callable[[Kernels], list[Tensor]]) -> list[Tensor]:
        if not self.is_checking or path in self.disabled:
            return run(self._trusted(path))
        try:
            found = run(self._fast)
        except Exception as error:  # Triton raises many exception types
            self.disable(path, f"the kernel {kernel} does not run: {describe(error)}")
            return run(self._reference)
        expected = run(self._reference)
        worst = max(map(relative_error, found, expected))
        if worst > self._tolerance:
            self.disable(path, f"the kernel {kernel} differs from the reference by {worst:.1%}")
        return expected


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The distance of the worst row from the expected one, relative to that one's length, and at most 1.

    Rows whose expected values are not finite say nothing about a kernel, so they are left out.
    """
    found, expected = (torch.atleast_2d(each).flatten(1).double() for each in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return float(errors.nan_to_num(1).where(expected.isfinite().all(dim=1), 0).max().clamp(max=1))


def describe(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):  # it has the compiler's command, but not its message
        return "Triton cannot build its launcher, which needs a C compiler and Python.h (in the package python3-dev)"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
