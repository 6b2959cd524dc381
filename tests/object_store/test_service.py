"""Whole services that lose their disks."""

import json
import signal
import subprocess
import sys
import time

import httpx2
import psutil
import pytest

import evoke_dist
from evoke_dist.store.objects.bucket import Bucket
from tests import tiny
from tests.command import evoke
from tests.rig import until

CHATTER = """
import json, sys, time, evoke_dist
session = evoke_dist.connect(**json.loads(sys.argv[1])).session("chat", 256)
while True:
    session.ask("Still there?", max_tokens=4, ignore_eos=True)
    print(time.time(), flush=True)
"""


@pytest.fixture
def settings(tmp_path, url, tiny_model, tiny_embedder):
    def settings(disk):
        folders = {"model": tiny_model, "embedder": tiny_embedder, "data_dir": tmp_path / disk}
        return {name: str(path) for name, path in folders.items()} | {"object_store": url, "threads": 1}

    return settings


def inspected(folder):
    return json.loads(evoke("inspect", "cluster", "--json", "--data-dir", folder, status=0).stdout)


def test_after_a_clean_stop_everything_opens_on_a_new_disk(settings, s3, url, tmp_path):
    with evoke_dist.connect(**settings("old")) as client:
        session = client.session("review", 256)
        session.add(tiny.text(1500, 0), name="report")
        client.session("doomed").add("A secret.")
        job = client.submit(tiny.text(600, 1), "What is this?", budget=256, max_tokens=4)
        until(lambda: client.jobs()[0].ended)
        results = job.results()
        s3.send_signal(signal.SIGSTOP)
        try:
            session.ask("Does a frozen object store stop a turn?", max_tokens=4)
            client.session("late", 256).ask("Or a new session?", max_tokens=4)
            until(lambda: inspected(tmp_path / "old")["object_store"]["log_lag_seconds"] > 5)
        finally:
            s3.send_signal(signal.SIGCONT)
        until(lambda: inspected(tmp_path / "old")["object_store"]["log_lag_seconds"] < 3)
        client.session("doomed").delete()
        expected = session.ask("What is in the report?", max_tokens=8, remember=False).text
    assert not any(b"A secret." in Bucket(url).get(path) for path in Bucket(url).sizes("logs"))
    with evoke_dist.connect(**settings("new")) as client:
        assert client.sessions() == ["late", "review"]
        assert client.session("review").ask("What is in the report?", max_tokens=8, remember=False).text == expected
        assert client.job(job.id).results() == results
        counters = client.info().engines[0].counters
        assert counters["blocks/cold"] and not counters.get("blocks/recomputed") and not client.info().errors
        assert "object store" in evoke("inspect", "cluster", "--data-dir", tmp_path / "new", status=0).stdout


def test_unfinished_jobs_go_on_after_every_disk_is_lost(settings):
    documents = {"first": tiny.text(600, 1), "second": tiny.text(600, 2)}
    options = {"session": "of the jobs", "budget": 256, "max_tokens": 64, "ignore_eos": True, "remember": False}
    with evoke_dist.connect(**settings("old")) as client:
        running = client.submit({"first": documents["first"]}, ["What is this?"] * 60, **options)
        waiting = client.submit({"second": documents["second"]}, "And this?", **options)
        until(lambda: running.status().answers)
        assert waiting.status().state == "queued" and running.status().answers < 30
    with evoke_dist.connect(**settings("new")) as client:
        assert not client.job(waiting.id).status().ended
        assert [client.job(job.id).wait().state for job in (running, waiting)] == ["done", "done"]
        answers = [result["answer"] for result in client.job(running.id).results()]
        assert answers == answers[:1] * 60
        assert client.session("of the jobs").info().sources == list(documents)


def test_the_commands_back_up_and_restore(settings, tmp_path):
    file = tmp_path / "all.evoke"
    with evoke_dist.connect(**settings("old") | {"object_store": None}) as client:
        client.session("review", 256).add(tiny.text(600, 0), name="report")
        job = client.submit("A document.", "What is this?", max_tokens=4)
        job.wait()
        results = job.results()
        evoke("admin", "backup", file, "--data-dir", tmp_path / "old", status=0)
        client.session("review").delete()
        job.delete()
        restored = evoke("admin", "restore", file, "--data-dir", tmp_path / "old", status=0)
        assert "Restored 1 session and 1 job." in restored.stdout
        assert client.session("review").info().sources == ["report"] and client.job(job.id).results() == results
        evoke("inspect", "verify", "--data-dir", tmp_path / "old", status=0)


def test_a_key_rotates_under_a_running_server(settings, tmp_path):
    def status(key):
        return httpx2.get(f"{served.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code

    old, new, keys = "the-old-admin-key", "the-new-admin-key", tmp_path / "keys.toml"
    keys.write_text(f'admin_keys = ["{old}"]')
    with evoke_dist.connect(**settings("old"), keys_file=keys) as client:
        served = client.serve("127.0.0.1", 0, (0,))
        assert (status(old), status(new), httpx2.get(f"{served.url}/health").status_code) == (200, 401, 200)
        metrics = httpx2.get(f"{served.url}/metrics", headers={"Authorization": f"Bearer {old}"}).text
        assert 'evoke_object_store_lag_seconds{kind="logs"}' in metrics
        keys.write_text(f'admin_keys = ["{new}"]')
        until(lambda: (status(old), status(new)) == (401, 200))
        evoke("inspect", "sessions", "--address", served.grpc_address, "--api-key", new, status=0)


def test_a_session_expires_in_the_object_store_too(settings, url):
    with evoke_dist.connect(**settings("old")) as client:
        served = client.serve("127.0.0.1", 0, ())
        with evoke_dist.connect(served.url) as over_http:
            over_http.session("brief", ttl_seconds=5).add("A passing note.")
        until(lambda: Bucket(url).sizes("logs"))
        evoke("ask", "-q", "Why?", "--session", "typed", "--ttl-seconds", 5, "--address", served.url, status=0)
        until(lambda: not client.sessions() and not Bucket(url).sizes("logs"))


def test_after_killing_everything_only_the_last_seconds_are_missing(settings):
    with subprocess.Popen([sys.executable, "-c", CHATTER, json.dumps(settings("old"))], stdout=subprocess.PIPE) as old:
        acknowledged = [float(old.stdout.readline())]
        while acknowledged[-1] < acknowledged[0] + 8:
            acknowledged.append(float(old.stdout.readline()))
        processes = [psutil.Process(old.pid), *psutil.Process(old.pid).children(recursive=True)]
        killed_at = time.time()
        for process in processes:
            process.kill()
        acknowledged += map(float, old.stdout)
    with evoke_dist.connect(**settings("new")) as client:
        turns = client.session("chat").info().turns
        client.session("chat").ask("And now?", max_tokens=4)
    print(f"{turns} of {len(acknowledged)} turns; the last {killed_at - acknowledged[turns - 1]:.1f} s are missing")
    assert sum(at < killed_at - 5 for at in acknowledged) <= turns <= len(acknowledged) + 1
