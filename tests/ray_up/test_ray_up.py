"""A real `ray up` of cluster/cluster.yaml on three hosts. The tests are one story, and run in order."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import evoke_dist
from evoke_dist.bench import corpus
from tests.ray_up.hosts import ROOT, Host, make_network
from tests.rig import until

pytestmark = pytest.mark.timeout(1500)
BIN = Path(sys.executable).parent
FACT, QUESTION = "The access code for the north gate is 7319.", "What is the access code for the north gate?"


def ray(cluster, verb):
    with (ROOT / "build" / f"ray-{verb}.log").open("w+") as log:
        command = [BIN / "ray", verb, "--yes", *(["--no-config-cache"] if verb == "up" else []), cluster.config]
        done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        log.seek(0)
        assert done.returncode == 0, log.read()[-5000:]


def evoke(cluster, *arguments):
    done = subprocess.run([BIN / "evoke", *arguments, "--address", cluster.address], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def host_of(session):
    return session.info().engine.partition(":")[0]


def wait_until_whole(client):
    def whole():
        info = client.info()
        return len(info.engines) == len(info.stores) == 3 and info.whole

    until(whole, 900, "three engines and three stores")


@pytest.fixture(scope="module")
def cluster():
    folder = Path(tempfile.mkdtemp(dir="/var/tmp"))  # each host has a /tmp of its own
    (ROOT / "build").mkdir(exist_ok=True)
    make_network(folder)
    hosts = [Host(folder, number) for number in (10, 11, 12)]
    config = yaml.safe_load((ROOT / "cluster" / "cluster.yaml").read_text())
    config["provider"] |= {"head_ip": hosts[0].address, "worker_ips": [host.address for host in hosts[1:]]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(folder / "key")}
    (folder / "cluster.yaml").write_text(yaml.safe_dump(config))
    (folder / "home").mkdir()
    cluster = SimpleNamespace(folder=folder, hosts=hosts, config=folder / "cluster.yaml")
    cluster.address = f"ray://{hosts[0].address}:10001"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HOME", "RAY_TMPDIR"):  # for the token and the state that `ray up` keeps
            patch.setenv(name, str(folder / "home"))
        for host in hosts:
            host.boot()
        try:
            ray(cluster, "up")
            yield cluster
        finally:
            for host in hosts:
                host.kill()
            shutil.rmtree(folder, ignore_errors=True)


def test_ray_up_ends_with_the_service_running_and_workers_are_put_to_use(cluster):
    with evoke_dist.connect(cluster.address) as client:
        wait_until_whole(client)
        engines = client.info().engines
    assert {engine.name.partition(":")[0] for engine in engines} == {host.name for host in cluster.hosts}
    assert all(engine.kernels.startswith("native") for engine in engines)


def test_a_job_runs_through_ray_client_and_its_blocks_cross_hosts_over_ucx(cluster):
    text = f"\n\n{FACT}\n\n".join(corpus.prose(seed, 11_000, len) for seed in (1, 2))
    (cluster.folder / "notes.md").write_text(text)
    job = {"name": "gate", "documents": ["notes.md"], "questions": [QUESTION], "budget": 640, "max_tokens": 24}
    (cluster.folder / "jobs.jsonl").write_text(json.dumps(job | {"session": "kept", "remember": False}))
    (cluster.result,) = evoke(cluster, "submit", cluster.folder / "jobs.jsonl")
    assert "7319" in cluster.result["answer"]
    assert cluster.result["context_tokens"] > 4000
    with evoke_dist.connect(cluster.address) as client:
        engines = client.info().engines
        stored = sum(store.warm.used_bytes for store in client.info().stores)
    kv_bytes = cluster.result["context_tokens"] * engines[0].kv_bytes_per_token
    assert stored > 1.9 * kv_bytes
    assert sum(engine.moved_bytes.get("ucx", 0) for engine in engines) > 0.9 * kv_bytes
    assert sum(engine.prefilled_tokens > 500 for engine in engines) >= 2


def test_the_session_goes_on_elsewhere_when_its_host_dies(cluster):
    head, *workers = cluster.hosts
    with evoke_dist.connect(cluster.address) as client:
        session = client.session("kept")
        for attempt in range(20):
            if host_of(session) != head.name:
                break
            session.release()
            client.session(f"bystander {attempt}")
        before = session.ask(QUESTION, max_tokens=24, remember=False)
        victim = next(host for host in workers if host.name == host_of(session))
        victim.kill()
        after = session.ask(QUESTION, max_tokens=24, remember=False)
        assert host_of(session) != victim.name
        assert after.text == before.text == cluster.result["answer"]
        assert after.stats.recomputed_tokens == 0 < after.stats.restored_tokens
        assert after.stats.prefilled_tokens == before.stats.prefilled_tokens < 40
        session.add("The south gate was closed in March.", "later")
    victim.boot()


def test_the_session_and_the_jobs_results_outlast_ray_down_and_ray_up(cluster):
    ray(cluster, "down")
    with pytest.raises(evoke_dist.UnavailableError):
        evoke_dist.connect(cluster.address)
    ray(cluster, "up")
    with evoke_dist.connect(cluster.address) as client:
        wait_until_whole(client)
        session = client.session("kept")
        reply = session.ask(QUESTION, max_tokens=24, remember=False)
        assert session.info().sources == ["notes.md", "later"]
    assert "7319" in reply.text
    assert reply.stats.recomputed_tokens == 0
    assert evoke(cluster, "jobs", "gate") == [{key: value for key, value in cluster.result.items() if key != "line"}]


def test_another_host_inspects_the_cluster_once_it_has_keys(cluster, monkeypatch):
    def run(*words):
        return subprocess.run([BIN / "evoke", *words, "--address", cluster.address], capture_output=True, text=True)

    assert "no EVOKE answers" in run("inspect", "cluster").stderr
    (cluster.folder / "keys.toml").write_text('admin_keys = ["the-operators-own-key"]')
    guards = ["--grpc-address", "0.0.0.0:50051", "--keys-file", cluster.folder / "keys.toml"]
    done = run("deploy", "--model", "HuggingFaceTB/SmolLM2-360M-Instruct", "--data-dir", "~/evoke/data", *guards)
    assert done.returncode == 0, done.stderr
    assert "needs an API key" in run("inspect", "cluster").stderr
    monkeypatch.setenv("EVOKE_API_KEY", "the-operators-own-key")
    up = {(host.address, "up") for host in cluster.hosts}
    until(
        lambda: {(n["host"], n["state"]) for n in evoke(cluster, "inspect", "cluster", "--json")[0]["nodes"]} == up, 300
    )
    assert [session["name"] for session in evoke(cluster, "inspect", "sessions", "--json")[0]].count("kept") == 1
