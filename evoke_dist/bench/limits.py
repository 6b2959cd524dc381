"""What this machine can do at best, measured in the same run as what is compared with it."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from evoke_dist.telemetry.machine import usable_cores
from evoke_kernels import best_kernels

_REPEATS = 7


def read_bytes_per_second(device: str) -> float:
    """The faster of torch's sum and the kernels' matrix-vector product, over far more than any cache holds."""
    matrix = torch.ones(1 << 16, 1 << 11, device=device)
    multiply, row = best_kernels(matrix.device, matrix.dtype).linear(matrix, None), matrix[:1]
    return matrix.nbytes / min(_best(lambda: matrix.sum().item()), _best(lambda: multiply(row)[0, 0].item()))


def operations_per_second(device: str, dtype: torch.dtype) -> float:
    """The faster of torch's and the kernels' products of large matrices."""
    kernels, matrix = best_kernels(torch.device(device), dtype), torch.ones(1536, 1536, device=device, dtype=dtype)
    multiply, x = kernels.linear(matrix, None), matrix.to(kernels.activation_dtype)
    ours, theirs = _best(lambda: multiply(x)[0, 0].item()), _best(lambda: (matrix @ matrix)[0, 0].item())
    return 2 * len(matrix) ** 3 / min(ours, theirs)


def copy_seconds(size_bytes: int) -> float:
    """From memory that is in no cache, on all cores."""
    source, target = np.ones((2, _REPEATS, cores := usable_cores(), size_bytes // cores), np.uint8)
    rounds = zip(target, source, strict=True)
    with ThreadPoolExecutor(cores) as threads:
        return _best(lambda: list(threads.map(np.copyto, *next(rounds))))


def disk_seconds(path: Path, size_bytes: int) -> float:
    """One read of a file's beginning, with the page cache dropped."""
    drop_page_cache(path)
    with path.open("rb", buffering=0) as file:
        buffer, started = bytearray(size_bytes), time.perf_counter()
        file.readinto(buffer)
        return time.perf_counter() - started


def drop_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
