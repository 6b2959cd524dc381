"""Seeded faults against shipping, on real stores in this process and a folder. SHIPPING_FAULTS and SEED set the run."""

import contextlib
import itertools
import os
import random
import shutil
from collections import Counter

import pytest

from evoke_client.errors import EvokeError
from evoke_dist.store.objects import ownership
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from tests.store.logs.test_chaos import NAMES, numbers_in, payload_of
from tests.store.shipping.site import Site

pytestmark = pytest.mark.timeout(0)
FAULTS = {
    "it is absent": 30,
    "it is full": 30,
    "it loses an answer": 60,
    "it loses a request": 60,
    "the router restarts": 12,
    "a store is replaced": 3,
    "two of three stores are lost": 3,
    "every disk is lost": 2,
}


class Run:
    """Each log holds a list of numbers. `possible` has its lists since the last complete shipment, the current last."""

    def __init__(self, folder, seed):
        self.url, self.folders = f"file://{folder}/bucket", (folder / str(number) for number in itertools.count())
        self.chance, self.numbers, self.counts = random.Random(seed), itertools.count(), Counter()
        self.possible = {name: [()] for name in NAMES}
        self.fault, self.calls_left = None, 0
        self.folder = next(self.folders)
        self.site = Site(self.folder, self.url, 3).recover()

    def call(self, original, *arguments):
        """Stands around every call to the object store."""
        self.calls_left -= 1
        fault = self.fault if self.calls_left == 0 or self.fault in ("it is absent", "it is full") else None
        if fault in ("it is absent", "it loses a request") or (fault == "it is full" and original.__name__ == "put"):
            raise ObjectStoreError("lost")
        answer = original(*arguments)
        if fault == "it loses an answer":
            raise ObjectStoreError("lost")
        return answer

    def open(self, name):
        log = self.site.client.open_log("t", name)
        return log, tuple(number for _, payload in log.read() for number in numbers_in(payload))

    def operate(self):
        """It must succeed, whatever the object store does."""
        name = self.chance.choice(NAMES)
        log, state = self.open(name)
        assert state == self.possible[name][-1]
        kind = self.chance.choices(["append", "compact", "delete"], [12, 3, 1])[0]
        new = {"append": (*state, next(self.numbers)), "compact": state, "delete": ()}[kind]
        if kind == "append":
            log.append("", payload_of(new[-1:]), {})
        elif kind == "compact":
            log.replace([payload_of(state)])
        else:
            log.delete()
        self.possible[name].append(new)
        self.counts[kind] += 1

    def ship(self):
        with contextlib.suppress(EvokeError):
            self.site.shipper.own()
        with contextlib.suppress(EvokeError):
            self.site.shipper.ship_logs()
            self.possible = {name: states[-1:] for name, states in self.possible.items()}
            self.counts["complete shipments"] += 1

    def recover(self):
        """Some logs are opened before the router has brought them back."""
        self.site.open()
        early = {name: self.open(name)[1] for name in self.chance.sample(NAMES, 2)}
        self.site.recover()
        for name in NAMES:
            state = self.open(name)[1]
            assert state == early.get(name, state) and state in self.possible[name], f"{name} has {state}"
            self.possible[name].append(state)

    def inject(self, fault):
        self.counts[fault] += 1
        site = self.site
        if fault == "the router restarts":
            site.restart_router()
            site.recover()
        elif fault == "every disk is lost":
            site.close()
            shutil.rmtree(self.folder)
            self.folder = next(self.folders)
            self.site = Site(self.folder, self.url, 3)
            self.recover()
        elif fault in ("a store is replaced", "two of three stores are lost"):
            lost = 1 if fault == "a store is replaced" else 2
            site.shipper.own()
            site.lose(lost)
            for _ in range(lost):
                site.start()
            site.revise()
            if lost == 2:
                self.recover()
            assert site.repair()
            site.recover()
        else:
            self.fault, self.calls_left = fault, self.chance.randrange(1, 7)
        self.operate()
        self.ship()
        self.fault = None
        if self.chance.random() < 0.5:
            self.operate()


def test_what_was_shipped_survives_and_what_was_deleted_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "_EXPIRY_SECONDS", -1)
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0)
    run = Run(tmp_path, int(os.getenv("SEED") or 0))
    for method in (Bucket.put, Bucket.delete, Bucket.sizes, Bucket.get):
        monkeypatch.setattr(Bucket, method.__name__, lambda *given, method=method: run.call(method, *given))
    try:
        faults = run.chance.choices(list(FAULTS), FAULTS.values(), k=int(os.getenv("SHIPPING_FAULTS") or 300))
        for number, fault in enumerate(faults, 1):
            run.inject(fault)
            if number % 500 == 0:
                print(f"{number} faults", flush=True)
        run.site.ship()
    finally:
        run.site.close()
    files = [path for path in (tmp_path / "bucket/logs").rglob("*") if path.is_file()]
    shipped = sorted(number for path in files for number in numbers_in(path.read_bytes()))
    print(dict(run.counts))
    assert run.counts["delete"] and shipped == sorted(each for states in run.possible.values() for each in states[-1])
