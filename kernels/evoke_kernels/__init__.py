"""The decoder's kernels behind one interface: native on a CPU, Triton on CUDA, and a torch reference everywhere."""

import torch

from evoke_kernels import libraries
from evoke_kernels.checked import CheckedKernels
from evoke_kernels.interface import Kernels, Layer, Linear, PageTable
from evoke_kernels.native import NativeKernels
from evoke_kernels.packing import packed_bytes
from evoke_kernels.reference import ReferenceKernels
from evoke_kernels.stack import NativeStack, SlotView

__all__ = [
    "CheckedKernels",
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
        return _triton_kernels(device, dtype)
    try:
        builds = libraries.runnable_builds()
        if builds:
            return NativeKernels(builds[0], dtype)
        reason = "the native ones were not built: install with a C++ compiler"
    except OSError as error:
        reason = f"the native ones do not load: {error}"
    return ReferenceKernels(device, dtype, f"torch reference ({reason})")


def _triton_kernels(device: torch.device, dtype: torch.dtype) -> CheckedKernels:
    try:
        from evoke_kernels.gpu import TritonKernels
    except Exception as error:  # Triton may be absent, or too old
        kernels = CheckedKernels(ReferenceKernels(device, dtype), dtype)
        kernels.disable("attention", f"Triton cannot be imported: {error}")
        return kernels
    return CheckedKernels(TritonKernels(device, dtype), dtype)
