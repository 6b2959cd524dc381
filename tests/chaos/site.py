"""Three namespace hosts that run this checkout with a tiny model, and an operator who can reach them."""

import contextlib
import os
import secrets
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

import evoke_dist
from evoke_dist.cli.remote.connection import Remote
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import rpc
from tests import tiny
from tests.chaos.gateway import Gateway
from tests.object_store import s3_server
from tests.ray_up.hosts import NETWORK, ROOT, Host, make_network, run
from tests.rig import until

KEY = secrets.token_hex(16)


class Site:
    def __init__(self, patch, disk_bytes=None, **settings):
        """With `disk_bytes`, each data folder is a file system of that size.

        With `object_store`, the hosts reach the S3 server that the caller runs through `gateway`.
        """
        self.folder = Path(tempfile.mkdtemp(dir="/var/tmp"))  # each host has a /tmp of its own
        self.model, self.embedder = tiny.checkpoint(self.folder / "model"), tiny.embedder(self.folder / "embedder")
        (self.folder / "keys.toml").write_text(f'admin_keys = ["{KEY}"]')
        make_network(self.folder)
        self.hosts = self.head, *self.workers = [Host(self.folder, number, installs=False) for number in (10, 11, 12)]
        self._disks = [host.home / "data" for host in self.hosts] if disk_bytes else []
        for disk in self._disks:
            disk.mkdir()
            run("mount", "-t", "tmpfs", "-o", f"size={disk_bytes}", "tmpfs", disk)
        patch.setenv("RAY_AUTH_TOKEN", token := secrets.token_hex(16))
        patch.setenv("RAY_CLIENT_RECONNECT_GRACE_PERIOD", "3")
        own = {"model": self.model, "embedder": self.embedder, "keys_file": self.folder / "keys.toml"}
        own |= {"grpc_address": "0.0.0.0:50051", "threads": 1, "device": "cpu"} | settings
        self.gateway = Gateway(f"{NETWORK}.1") if "object_store" in settings else None
        variables = {f"EVOKE_{name.upper()}": value for name, value in own.items()} | {
            "RAY_AUTH_TOKEN": token,
            "RAY_prestart_worker_first_driver": "0",
            "PYTHONPATH": os.getenv("PYTHONPATH", ""),
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        }
        if self.gateway:
            variables |= s3_server.ENVIRONMENT | {"AWS_ENDPOINT_URL": self.gateway.url}
        self._prefix = "export " + " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
        self.address = f"ray://{self.head.address}:10001"
        channel = grpc.insecure_channel(f"{self.head.address}:50051", rpc.OPTIONS)
        self.operator = Remote(channel, self.head.address, KEY, "", as_json=False)

    def start(self):
        self._start(self.head, "--head --port=6379 --ray-client-server-port=10001 --include-dashboard=false")
        with ThreadPoolExecutor() as threads:
            joining = threads.map(self.join, self.workers)
            self.head.ssh(f"{self._prefix}; evoke deploy --address auto --data-dir '~/data'")
            list(joining)

    def join(self, worker):
        self._start(worker, f"--address={self.head.address}:6379")

    def states(self):
        with contextlib.suppress(evoke_dist.UnavailableError):
            nodes = self.operator.call("GetCluster", pb.ClusterRequest(brief=True), 10).nodes
            return [node.state for node in nodes]

    def shipping(self):
        """Returns the lag of the logs in seconds, and the shipper's errors."""
        cluster = self.operator.call("GetCluster", pb.ClusterRequest(brief=True), 30)
        return cluster.object_store.log_lag_seconds, [error for error in cluster.errors if "shipping" in error]

    def wait_until_whole(self, client):
        until(lambda: self.states() == ["up"] * 3 and client.info().whole, 240, "three whole nodes")

    def close(self):
        for host in self.hosts:
            host.kill()
        if self.gateway:
            self.gateway.close()
        (ROOT / "build").mkdir(exist_ok=True)
        for path in (self.head.home / "data").glob("events*.jsonl"):  # to see what happened, if it failed
            shutil.copy(path, ROOT / "build")
        for disk in self._disks:
            run("umount", "--lazy", disk)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, host, role):
        (host.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would look for a cloud's metadata
        host.boot()
        small = f"--node-ip-address={host.address} --num-cpus=1 --object-store-memory={100 << 20}"
        host.ssh(f"{self._prefix}; {ROOT}/cluster/start.sh {role} {small} >>~/ray.log 2>&1 || ! tail ~/ray.log")
