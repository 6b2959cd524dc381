"""Services that start in a folder of files named like libraries, and actors that die while they start."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import tiny
from tests.command import evoke, serving
from tests.operations.site import FACT, QUESTION, fetch, printed

POLICY = """
from evoke_dist.policies import Plan, Policy

class Few(Policy):
    def plan(self, turn):
        from my_numbers import COUNT
        return Plan(0, [[match.block] for match in turn.matches()[:COUNT]])
"""
# Python runs this first in every process. It breaks the import that the file `fault` names, in one kind of actor.
SITECUSTOMIZE = """
import os, sys

class Faults:
    def find_spec(self, name, *_):
        if sys.argv[0].endswith("default_worker.py"):
            with open(os.path.join(os.path.dirname(__file__), "fault")) as file:
                module, action = file.read().split(" ", 1)
            if name == module:
                exec(action)

sys.meta_path.insert(0, Faults())
"""
PROGRAM = """
import pathlib, sys
import ray, evoke_dist

ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, log_to_driver=False)
for fault in sys.argv[1:]:
    pathlib.Path(__file__).with_name("fault").write_text(fault)
    try:
        with evoke_dist.connect() as client:
            client.session("s", policy="my_policy:Few")
            client.serve(port=0)
    except evoke_dist.EvokeError as error:
        with pathlib.Path(__file__).with_name("errors").open("a") as file:
            print(error, file=file)
"""
FAULTS = {
    "grpc_health raise ImportError('no health')": "the router did not start: ImportError: no health",
    "grpc_health os._exit(1)": "the router did not start: its process ended",
    "evoke_dist.actors.store_actor assert 'evoke_dist.actors.router' in sys.modules, 'no store'": (
        "the store did not start: AssertionError: no store"
    ),
    "torch sys.exit('no torch')": "the engine did not start: SystemExit: no torch",
    "torch os._exit(1)": "the engine did not start: its process ended",
    "uvicorn raise ImportError('no server')": "the HTTP server did not start: ImportError: no server",
}


@pytest.fixture
def folder(tmp_path, tiny_model, tiny_embedder, monkeypatch):
    """The working directory. It has a policy, and files named like libraries, none of which may be run."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    for name, value in {"MODEL": tiny_model, "EMBEDDER": tiny_embedder, "DATA_DIR": tmp_path / "data"}.items():
        monkeypatch.setenv(f"EVOKE_{name}", str(value))
    Path("my_policy.py").write_text(POLICY)
    Path("my_numbers.py").write_text("COUNT = 2")
    names = {*importlib.metadata.packages_distributions(), "h2", "brotli", "dataclasses", "csv", "statistics"}
    for name in filter(str.isidentifier, names - {"evoke_dist", "evoke_client"}):
        Path(f"{name}.py").write_text(f"import sys; print(__name__, sys.argv, file=open({str(folder / 'ran')!r}, 'a'))")
    yield folder
    assert not (folder / "ran").exists(), (folder / "ran").read_text()


def test_only_a_named_policy_is_imported_from_the_folder_and_attached_commands_get_the_servers_settings(folder):
    Path("notes.md").write_text(tiny.with_fact(1500, FACT))
    with serving("--port", 0, "--grpc-port", 0, "--budget", 448, "--policy", "my_policy:Few") as server:
        body = {"messages": [{"role": "user", "content": "Hello there"}], "max_tokens": 2, "user": "ada"}
        assert fetch(f"{server.url}/v1/chat/completions", body=body)[0] == 200
        ask = ["ask", "notes.md", "-q", QUESTION, "--max-tokens", 2, "--session"]
        assert len(printed(*ask, "new")["recalled"]) == 2
        printed(*ask, "own", "--budget", 512), printed(*ask, "own")
        listed = {each["name"][:5]: each for each in printed("inspect", "sessions")}
        assert {name: each["budget"] for name, each in listed.items()} == {"new": 448, "own": 512, "~http": 448}
        assert evoke("inspect", "sessions").stdout.split()[-4:] == ["ada", "-", "Hello", "there"]
        assert printed("inspect", "block", printed("inspect", "blocks", "--session", "new")[0]["key"])["tokens"]
        described = printed("inspect", "cluster")
        assert described["tenants"][0]["cold_bytes"] == described["tiers"][2]["used_bytes"] > 0
        assert described["tenants"][0]["stored_bytes"] > 1.5 * described["tenants"][0]["cold_bytes"]  # shared blocks
        metrics = fetch(f"{server.url}/metrics")[1]
        assert 'evoke_http_requests_total{route="/v1/chat/completions",status="200"} 1.0' in metrics
        assert "evoke_unstored_blocks_total{" in metrics and 'evoke_collections_total{outcome="failed"}' in metrics


def test_on_a_programs_own_ray_an_actor_that_cannot_start_gives_its_own_error(folder, tmp_path):
    for name, text in {"sitecustomize.py": SITECUSTOMIZE, "program.py": PROGRAM, "fault": "none pass"}.items():
        (tmp_path / name).write_text(text)
    with tempfile.TemporaryDirectory(prefix="evoke-", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")])),
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        }
        command = [sys.executable, tmp_path / "program.py", *FAULTS]
        subprocess.run(command, env=environment, check=True)
    errors = (tmp_path / "errors").read_text().splitlines()
    assert [error[: len(start)] for error, start in zip(errors, FAULTS.values(), strict=True)] == [*FAULTS.values()]


def test_an_engine_that_ray_gave_a_gpu_that_torch_cannot_use_fails_with_the_driver_that_it_needs(folder, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    said = evoke("ask", "-q", QUESTION, status=1).stderr
    assert "the engine cannot use its GPU" in said and "NVIDIA driver" in said and "EVOKE_DEVICE=cpu" in said
