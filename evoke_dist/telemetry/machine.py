"""The memory and cores that this process may use, respecting cgroup limits."""

import ctypes
import os
import socket
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def available_bytes() -> int:
    import psutil  # not at the top, so that `evoke_dist` can be imported and say that it is missing

    available = psutil.virtual_memory().available
    try:
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    except (OSError, KeyError, ValueError):  # no cgroup, or no limit
        return available


def usable_cores() -> int:
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    try:
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))


def return_free_memory() -> None:
    """Returns freed heap memory to the OS. glibc otherwise keeps it, so the process would seem to keep growing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
