from types import SimpleNamespace

import psutil
import pytest

from evoke_dist.store.folder import folder_of_host
from evoke_dist.telemetry import machine

V1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.stat": "total_rss 300\ntotal_shmem 100",
    "cpu/cpu.cfs_quota_us": "100000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}
V2 = {"memory.max": "1000", "memory.stat": "anon 300\nshmem 100", "cpu.max": "100000 100000"}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_containers_limits_are_read(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert (machine.available_bytes(), machine.usable_cores()) == (600, 1)


def test_hosts_that_share_a_folder_get_one_each_and_the_first_inherits_the_old_one(tmp_path, monkeypatch):
    mounts = {"/": "ext4", str(tmp_path): "nfs4", str(tmp_path / "local"): "xfs"}
    listed = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    shared = tmp_path / "store-0"
    assert machine.is_on_network(shared) and not machine.is_on_network(tmp_path / "local/x")
    shared.mkdir()
    (shared / "store.json").touch()
    first, second, again = (folder_of_host(shared, host) for host in "aba")
    assert first == again != second and (first / "store.json").exists() and not second.exists()
