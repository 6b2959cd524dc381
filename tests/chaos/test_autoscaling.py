"""`make test-autoscaling`: Ray's own autoscaler, with the provider that starts nodes as processes on this host."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import evoke_dist
from tests import tiny
from tests.command import evoke
from tests.multinode import Nodes, wait_until_whole
from tests.rig import until

pytestmark = pytest.mark.timeout(600)
SESSIONS = 16
RESOURCES = {"CPU": 1, "object_store_memory": 100 << 20}
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "idle_timeout_minutes": 0.15,
    "upscaling_speed": 1.0,
    "provider": {
        "type": "external",  # the type `fake_multinode` needs a file that Ray's wheel lacks
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": RESOURCES, "node_config": {}, "min_workers": 0, "max_workers": 2},
    },
    "auth": {},
    "docker": {},
    "file_mounts": {},
    **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter", "initialization_commands")},
    **{
        f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    },
}
PROGRAM = f"""
import os, pathlib, subprocess, sys
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
(config := pathlib.Path.home() / "cluster.json").write_text({json.dumps(CONFIG)!r})
os.environ.update(RAY_FAKE_CLUSTER="1", AUTOSCALER_UPDATE_INTERVAL_S="1", RAY_enable_autoscaler_v2="1")
os.environ.update(RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID, RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID)
command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", "--num-cpus=1"]
command += ["--include-dashboard=false", "--object-store-memory={100 << 20}", f"--autoscaling-config={{config}}"]
head = subprocess.Popen([*command, f"--ray-client-server-port={{sys.argv[1]}}"], stdout=sys.stderr)
print("done", flush=True)
head.wait()
"""


@pytest.fixture
def nodes(monkeypatch, tmp_path, tiny_model, tiny_embedder):
    for name, value in {"EMBEDDER": tiny_embedder, "THREADS": 1, "SCALE_DOWN_SECONDS": 5, "REPLICAS": 1}.items():
        monkeypatch.setenv(f"EVOKE_{name}", str(value))
    nodes = Nodes(1, monkeypatch, PROGRAM)
    try:
        flags = ["--model", tiny_model, "--data-dir", tmp_path, "--min-engines", 1, "--max-engines", 2]
        done = evoke("deploy", "--address", nodes.address, *flags)
        assert done.returncode == 0, done.stderr
        yield nodes
    finally:
        nodes.close()


def test_a_node_comes_with_the_load_and_is_drained_and_removed_after_it(nodes):
    stopping = threading.Event()

    def talk(session):
        turns = 0
        while not stopping.is_set():
            session.ask(tiny.text(20, turns), 200, ignore_eos=True)
            turns += 1
        return turns

    with evoke_dist.connect(nodes.address) as client, ThreadPoolExecutor(SESSIONS) as threads:
        sessions = [client.session(str(number), 512) for number in range(SESSIONS)]
        turns = threads.map(talk, sessions)
        try:
            until(lambda: len(client.info().engines) == 2, 120, "a second engine")
        finally:
            stopping.set()
        turns = list(turns)
        wait_until_whole(client, 1)
        until(lambda: len(nodes.processes("raylet")) == 1, 60, "the autoscaler to remove the node")
        assert [session.info().turns for session in sessions] == turns
        assert not any(session.ask(tiny.text(20), 4).stats.recomputed_tokens for session in sessions)
