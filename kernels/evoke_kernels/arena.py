"""Memory for the CPU's weights, on huge pages. Decoding streams through all of them, and misses the TLB less."""

import threading

import numpy as np
import torch
from torch import Tensor

_CHUNK_BYTES = 128 << 20
_LINE_BYTES = 64


class Arena:
    """Packs tensors into large NumPy arrays, for which NumPy asks Linux for huge pages.

    One weight is often smaller than a huge page. A chunk is freed with its last tensor.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def copy(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous copy that begins at a cache line."""
        with self._lock:
            if len(self._free) < tensor.nbytes + _LINE_BYTES:
                self._free = np.empty(max(tensor.nbytes + _LINE_BYTES, _CHUNK_BYTES), np.uint8)
            start = -self._free.ctypes.data % _LINE_BYTES
            end = start + tensor.nbytes
            own = self._free[start:end]
            self._free = self._free[end:]
        return torch.from_numpy(own).view(tensor.dtype).view(tensor.shape).copy_(tensor)
