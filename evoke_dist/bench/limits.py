"""Hardware limits. A benchmark measures them in the same run as the results that it compares with them."""

import os
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from evoke_dist.telemetry.machine import usable_cores
from evoke_kernels import best_kernels

_REPEATS, _ENOUGH_SECONDS = 7, 5.0


def read_bytes_per_second(device: str, size_bytes: int = 512 << 20) -> float:
    """Memory bandwidth: the faster of torch's sum and our matrix-vector product, on data larger than any cache."""
    matrix = torch.ones(size_bytes >> 13, 1 << 11, device=device)
    multiply, row = best_kernels(matrix.device, matrix.dtype).linear(matrix, None), matrix[:1]
    ours, theirs = _fastest(lambda: multiply(row)[0, 0].item()), _fastest(lambda: matrix.sum().item())
    return matrix.nbytes / min(ours, theirs)


def operations_per_second(device: str, dtype: torch.dtype, side: int = 1536) -> float:
    """Compute throughput: the faster of torch's and our own multiplication of large matrices."""
    kernels, matrix = best_kernels(torch.device(device), dtype), torch.randn(side, side, device=device, dtype=dtype)
    multiply, x = kernels.linear(matrix, None), matrix.to(kernels.activation_dtype)
    ours, theirs = _fastest(lambda: multiply(x)[0, 0].item()), _fastest(lambda: (matrix @ matrix)[0, 0].item())
    return 2 * len(matrix) ** 3 / min(ours, theirs)


def upload_bytes_per_second(device: str, size_bytes: int) -> float:
    """The rate of one large copy from pinned host memory to the device."""
    source = torch.ones(size_bytes, dtype=torch.uint8, pin_memory=device == "cuda")
    target = torch.empty_like(source, device=device)
    return size_bytes / _fastest(lambda: target.copy_(source))  # a blocking copy waits for the device


def copy_seconds(size_bytes: int) -> float:
    """The time to copy this many bytes on all cores, from memory that is not in a CPU cache."""
    source, target = np.ones((2, _REPEATS, cores := usable_cores(), size_bytes // cores), np.uint8)
    rounds = zip(target, source, strict=True)
    with ThreadPoolExecutor(cores) as threads:
        return _fastest(lambda: list(threads.map(np.copyto, *next(rounds))))


def disk_seconds(path: Path, size_bytes: int) -> float:
    """The time to read the first `size_bytes` of a file, with the page cache dropped."""
    drop_page_cache(path)
    with path.open("rb", buffering=0) as file:
        buffer, started = bytearray(size_bytes), time.perf_counter()
        file.readinto(buffer)
        return time.perf_counter() - started


def drop_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fastest(work: Callable[[], object]) -> float:
    """Slow work is not repeated: without BF16 instructions, torch's bfloat16 matmul takes many seconds."""
    times = list[float]()
    while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
        times.append(timeit.timeit(work, number=1))
    return min(times)
