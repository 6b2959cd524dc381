"""The memory and cores that this process may use, respecting cgroup limits."""

import contextlib
import ctypes
import os
import socket
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "sshfs")


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def available_bytes() -> int:
    import psutil  # not at the top, so that `evoke_dist` can be imported and say that it is missing

    available = psutil.virtual_memory().available
    for limit, stat, counted in (
        ("memory.max", "memory.stat", ("anon", "shmem")),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),  # cgroup v1
    ):
        with contextlib.suppress(OSError, KeyError, ValueError):  # no such cgroup, or no limit
            used = dict(line.split() for line in (_CGROUP / stat).read_text().splitlines())
            available = min(available, int((_CGROUP / limit).read_text()) - sum(int(used[name]) for name in counted))
    return int(available)


def usable_cores() -> int:
    import psutil

    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2 and v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in files).split())
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return int(cores)


def is_on_network(path: Path) -> bool:
    """Whether other hosts may see the same files at this path."""
    import psutil

    mounts = [each for each in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(each.mountpoint)]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return bool(nearest and nearest.fstype.removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS))


def return_free_memory() -> None:
    """Returns freed heap memory to the OS. glibc otherwise keeps it, so the process would seem to keep growing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
