"""`make test-soak`: sessions that hold ten times what the hot and warm tiers do, for MINUTES on end."""

import itertools
import os
import random
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evoke_dist
from evoke_client.errors import UnavailableError
from evoke_dist.actors.engine_client import Backoff
from evoke_dist.cli.tables import table
from evoke_dist.transport import inspection_pb2 as pb
from tests import tiny
from tests.chaos.site import Site

pytestmark = pytest.mark.timeout(0)
HOT_BYTES, WARM_BYTES, COLD_BYTES, TOKEN_BYTES = 1 << 20, 2 << 20, 96 << 20, 1024
SESSIONS, WORKERS = 32, 2
SESSION_TOKENS = 10 * 3 * (HOT_BYTES + WARM_BYTES) // TOKEN_BYTES // SESSIONS
TITLES = ("ray::Router", "ray::EngineActor", "ray::StoreActor")


@pytest.fixture
def site(monkeypatch):
    site = Site(monkeypatch, hot_bytes=HOT_BYTES, warm_bytes=WARM_BYTES, cold_bytes=COLD_BYTES, prefetch_bytes="1MiB")
    try:
        site.start()
        yield site
    finally:
        site.close()


def own_megabytes(process):
    """Without mapped files, which the system takes back when it likes."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024 / 1e6


def document(chance):
    """Of about SESSION_TOKENS, or a little more, and sharing no block with another."""
    lines = tiny.TEXT[chance.randrange(300_000) :][: 3 * SESSION_TOKENS].split("\n")
    return "\n".join(f"{line} {chance.randrange(100)}" if line else "" for line in lines)


def test_each_tier_keeps_its_limit_and_each_process_its_memory(site, monkeypatch):
    stopping, samples, fullest = threading.Event(), defaultdict(list), defaultdict(float)

    def renew(number, chance):
        client.session(str(number)).delete()
        client.session(str(number), 256).add(document(chance), "text")

    def work(worker):
        chance = random.Random(worker)
        for turn in itertools.count():
            number = chance.randrange(worker, SESSIONS, WORKERS)
            if stopping.wait(0.05):
                return turn
            if chance.random() < 0.05:
                renew(number, chance)
            question = tiny.TEXT[chance.randrange(300_000) :][:80]
            assert client.session(str(number)).ask(f"{question}?", 12, ignore_eos=True).stats.peak_hot_tokens <= 256

    with evoke_dist.connect(site.address) as client, ThreadPoolExecutor(WORKERS) as threads:
        site.wait_until_whole(client)
        for number in range(SESSIONS):
            renew(number, random.Random(f"first {number}"))
        processes = {
            f"{name} on {host.name}": process
            for host in site.hosts
            for process in host.processes()
            if (name := process.name().partition(".")[0]).startswith(
                (*(title[:15] for title in TITLES), "raylet", "gcs")
            )
        }
        retried, delay_after = [], Backoff.delay_after
        monkeypatch.setattr(Backoff, "delay_after", lambda own, error: retried.append(error) or delay_after(own, error))
        workers = [threads.submit(work, worker) for worker in range(WORKERS)]
        ends = time.monotonic() + 60 * float(os.getenv("MINUTES") or 20)
        try:
            while time.monotonic() < ends and not any(worker.done() for worker in workers):
                for node in site.operator.call("GetCluster", pb.ClusterRequest(brief=True)).nodes:
                    for tier in (*node.store.tiers, *(engine.hot for engine in node.engines if engine.answers)):
                        fullest[tier.name] = max(fullest[tier.name], tier.used_bytes / tier.limit_bytes)
                for name, process in processes.items():
                    samples[name].append(own_megabytes(process))
                time.sleep(2)
        finally:
            stopping.set()
        turns = sum(worker.result() for worker in workers)
        held = sum(client.session(str(number)).info().context_tokens for number in range(SESSIONS)) * TOKEN_BYTES
    quarters = {
        name: [statistics.median(values[len(values) * n // 4 : len(values) * (n + 1) // 4]) for n in range(4)]
        for name, values in sorted(samples.items())
    }
    print(
        table(["MB in each quarter", "1", "2", "3", "4"], ((name, *map(round, own)) for name, own in quarters.items()))
    )
    print(f"{turns} turns on {held / 3 / (HOT_BYTES + WARM_BYTES):.1f} times hot and warm; fullest:", dict(fullest))
    assert not [error for error in retried if isinstance(error, UnavailableError)], "a working engine was given up on"
    assert held >= 10 * 3 * (HOT_BYTES + WARM_BYTES)
    assert fullest["warm"] > 0.9 and max(fullest.values()) <= 1
    for host in site.hosts:
        assert (host.home / "data/store-0/blocks/data.mdb").stat().st_size <= 2 * COLD_BYTES + (4 << 20)
    assert len(quarters) == 11
    assert not {name: own for name, own in quarters.items() if own[3] > 1.05 * own[1] + 5}
