"""`make test-chaos`. FAULTS and SEED in the environment set the run; without FAULTS, each kind comes once.

ONLY is a regular expression that chooses the kinds by their names.
"""

import os
import random
import re
import statistics
import time
from collections import defaultdict

import pytest

from evoke_dist.cli.tables import table
from evoke_dist.store.objects.bucket import Bucket
from evoke_dist.transport import inspection_pb2 as pb
from tests.chaos import faults
from tests.chaos.erasures import Erasures
from tests.chaos.load import DEADLINE_SECONDS, Load, check
from tests.chaos.site import Site
from tests.object_store import s3_server
from tests.rig import until

pytestmark = pytest.mark.timeout(0)
URL = "s3://evoke/chaos"


@pytest.fixture
def site(monkeypatch, tmp_path_factory):
    limits = {"warm_bytes": "4MiB", "cold_bytes": "32MiB", "object_store_bytes": "64MiB"}
    with s3_server.running(tmp_path_factory.mktemp("s3")):
        site = Site(monkeypatch, 256 << 20, object_store=URL, repair_after_seconds=5, **limits)
        try:
            site.start()
            yield site
        finally:
            site.close()


def schedule(count, chance):
    names = [name for name in faults.FAULTS if re.search(os.getenv("ONLY", ""), name)]
    names += chance.choices(names, [faults.FAULTS[name][1] for name in names], k=max(count - len(names), 0))
    chance.shuffle(names)
    return names


def test_nothing_acknowledged_is_lost_or_doubled_no_damaged_block_is_used_and_erased_text_is_gone(site, start):
    seed = int(os.getenv("SEED") or 0)
    load, times = Load(site.address, seed, Erasures(site.operator)), defaultdict(list)
    site.wait_until_whole(load.client)
    for number, name in enumerate(schedule(int(os.getenv("FAULTS") or 0), random.Random(seed)), 1):
        began = time.monotonic()
        faults.FAULTS[name][0](site, random.Random(f"{seed} {number}"), load)
        load.wait_for_every_session()
        site.wait_until_whole(load.client)
        times[name].append((load.longest_wait(began), time.monotonic() - began))
        print(
            f"{number} {name}: a request took {times[name][-1][0]:.1f} s, whole after {times[name][-1][1]:.1f} s",
            flush=True,
        )
        assert not load.failures()
    load.stop()

    assert load.longest_wait(0) < DEADLINE_SECONDS
    until(lambda: not any(engine.leases for engine in load.client.info().engines), what="the leases to return")
    load.client.close()
    print(f"erased data was in no file after {load.erasures.wait_until_gone(site.hosts, Bucket(URL)):.0f} s")
    counts = check(load.requests, site.operator, start(site.model, site.embedder)) + load.erasures.counts
    assert all(counts[kind] for kind in ("texts removed", "texts replaced", "texts deleted", "erased blocks sought"))
    assert not site.operator.call("Verify", pb.Empty()).damage
    rows = [
        (name, len(times[name]), *map(spread, zip(*times[name], strict=True))) for name in faults.FAULTS if times[name]
    ]
    print(table(["fault", "count", "slowest request, s", "whole again, s"], rows))
    print(dict(counts), "requests cut off by a restart:", sum(request.excused for request in load.requests))


def spread(values):
    return f"{statistics.median(values):.1f} ({max(values):.1f})"
