"""The decoder's kernels behind one interface: native on a CPU, and a torch reference everywhere."""

import torch

from evoke_kernels import libraries
from evoke_kernels.interface import Kernels, Linear, PageTable
from evoke_kernels.native import NativeKernels
from evoke_kernels.reference import ReferenceKernels

__all__ = ["Kernels", "Linear", "NativeKernels", "PageTable", "ReferenceKernels", "best_kernels"]


def best_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The fastest kernels for this device. Their `name` says which they are, and why if they are a fallback."""
    if device.type != "cpu":
        return ReferenceKernels(device, dtype)
    try:
        builds = libraries.runnable_builds()
        if builds:
            return NativeKernels(builds[0], dtype)
        reason = "the native ones were not built: install with a C++ compiler"
    except OSError as error:
        reason = f"the native ones do not load: {error}"
    return ReferenceKernels(device, dtype, f"torch reference ({reason})")
