"""The decoder's kernels behind one interface: native on a CPU, Triton on CUDA, and a torch reference everywhere."""

import torch

from evoke_kernels import libraries
from evoke_kernels.interface import Kernels, Layer, Linear, PageTable
from evoke_kernels.native import NativeKernels
from evoke_kernels.packing import packed_bytes
from evoke_kernels.reference import ReferenceKernels
from evoke_kernels.stack import NativeStack, SlotView

__all__ = [
    "Kernels",
    "Layer",
    "Linear",
    "NativeKernels",
    "NativeStack",
    "PageTable",
    "ReferenceKernels",
    "SlotView",
    "best_kernels",
    "packed_bytes",
]


def best_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Returns the fastest kernels for this device. If they are a fallback, their `name` includes the reason."""
    if device.type != "cpu":
        try:
            from evoke_kernels.gpu import TritonKernels

            kernels = TritonKernels(device, dtype)
            kernels.swiglu(torch.zeros(1, 2, device=device))  # fails early if Triton has no C compiler
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            return ReferenceKernels(device, dtype, f"torch reference (Triton does not run: {reason})")
        return kernels
    try:
        builds = libraries.runnable_builds()
        if builds:
            return NativeKernels(builds[0], dtype)
        reason = "the native ones were not built: install with a C++ compiler"
    except OSError as error:
        reason = f"the native ones do not load: {error}"
    return ReferenceKernels(device, dtype, f"torch reference ({reason})")
