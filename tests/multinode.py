"""Several Ray nodes on loopback, run by a process of their own so that tests reach them as users do."""

import contextlib
import os
import random
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.rig import listens, until

PORTS = range(25_000, 32_000)  # the system gives none of these to another process while Ray is still starting
PROGRAM = """
import sys
from ray.cluster_utils import Cluster
small = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_log_monitor": False, "labels": {"team": "ours"}}
head = {"ray_client_server_port": int(sys.argv[1]), "include_dashboard": False, "no_monitor": True}
cluster = Cluster(True, head_node_args=small | head)
nodes = []
print("done", flush=True)
for line in sys.stdin:
    if line.startswith("add"):
        nodes.append(cluster.add_node(**small | {"labels": {"team": line[3:].strip() or "ours"}}))
    else:
        cluster.remove_node(nodes.pop(), allow_graceful=False)
    print("done", flush=True)
"""


class Nodes:
    def __init__(self, count, patch, program=PROGRAM):
        self.home = Path(tempfile.mkdtemp(prefix="evoke-", dir="/tmp"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        port = next(port for port in random.sample(PORTS, 100) if not listens("127.0.0.1", port))
        self.address = f"ray://127.0.0.1:{port}"
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        environment = os.environ | {
            "GRPC_ENABLE_FORK_SUPPORT": "0",
            "HOME": str(self.home),
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]),
            "RAY_TMPDIR": str(self.home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_health_check_period_ms": "1000",
            "RAY_worker_niceness": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = psutil.Popen([sys.executable, "-c", program, str(port)], env=environment, **pipes)
        self._wait()
        for _ in range(count - 1):
            self.tell("add")
        until(lambda: listens("127.0.0.1", port), 60, "Ray Client's server, which starts after its node")

    def tell(self, command):
        """`add [TEAM]` starts a node, and `kill` kills the last."""
        print(command, file=self._process.stdin, flush=True)
        self._wait()

    def actors(self, kind):
        return self.processes(f"ray::{kind}")

    def processes(self, name):
        found = []
        for process in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if Path("".join(process.cmdline()[:1])).name.startswith(name):
                    found.append(process)
        return found

    def close(self):
        for process in [*self._process.children(recursive=True), self._process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        shutil.rmtree(self.home, ignore_errors=True)

    def _wait(self):
        assert "done\n" in iter(self._process.stdout.readline, "")


def wait_until_whole(client, nodes):
    def whole():
        info = client.info()
        return len(info.engines) == len(info.stores) == nodes and info.whole and info

    return until(whole, 120, f"{nodes} whole nodes")
