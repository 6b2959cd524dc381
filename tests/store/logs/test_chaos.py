"""Seeded faults against the log protocol and shipping, on real stores in this process and a folder.

LOG_FAULTS and SEED set the run.
"""

import contextlib
import itertools
import math
import os
import random
import shutil
import threading
from types import SimpleNamespace

import pytest

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.store import collection, survey
from evoke_dist.store.link import Link
from evoke_dist.store.objects import ownership
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from evoke_dist.store.unfinished import UnfinishedErasures
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport import store_pb2 as pb
from tests.rig import until
from tests.store.logs.writers import NAMES, Writers, key_of, numbers_in, payload_of
from tests.store.shipping.site import Site

pytestmark = pytest.mark.timeout(0)
NO_ENGINES = SimpleNamespace(forget_stale=lambda: True, keys_in_use=list)
FAULTS = {  # and how often each comes
    "lose a request": 50,
    "lose an answer": 50,
    "a rival cuts in": 50,
    "a store is cut off": 30,
    "a store restarts": 10,
    "a store is lost": 10,
    "a store drains": 10,
    "a store joins": 20,
    "most stores are away": 3,
    "the object store is absent": 12,
    "the object store is full": 12,
    "the object store loses a request": 20,
    "the object store loses an answer": 20,
    "the router restarts": 5,
    "two stores are lost for good": 2,
    "every disk is lost": 1,
}


def retry(action):
    """For steps that no fault strikes. A store that has just failed is still passed over for a moment."""

    def attempt():
        with contextlib.suppress(EvokeError):
            return action() is not False

    until(attempt, 300, action.__name__)


class Run:
    def __init__(self, folder, seed):
        self.url, self.folders = f"file://{folder}/bucket", (folder / str(number) for number in itertools.count())
        self.chance, self.lock = random.Random(seed), threading.Lock()
        self.start_pool(6)
        self.writers = Writers(self.pool.recover().roster, self.chance)
        self.counts = self.writers.counts
        self.fault = self.down = self.calls_left = None
        self.is_shipping = False

    def start_pool(self, count):
        self.folder = next(self.folders)
        self.pool = Site(self.folder, self.url, count, give_up_seconds=math.inf)
        self.collector = collection.Collector(self.pool.client.members, 3600, Counters())
        self.away = []

    def strike(self, kinds):
        """Returns the fault, if it is of these kinds and this call is the chosen one."""
        with self.lock:
            if self.fault not in kinds:
                return None
            self.calls_left -= 1
            return self.fault if self.calls_left == -1 else None

    def call_store(self, original, link, *arguments):
        strike = self.strike(("lose a request", "lose an answer", "a rival cuts in"))
        if link.store_id == self.down or strike == "lose a request":
            raise UnavailableError("lost")
        if strike == "a rival cuts in":
            self.writers.cut_in()
        answer = original(link, *arguments)
        if strike == "lose an answer":
            raise UnavailableError("lost")
        return answer

    def call_bucket(self, original, *arguments):
        is_recovering = any(each.members.roster.is_recovering for each in (self.pool.client, *self.writers.pools))
        assert self.is_shipping or is_recovering, "a writer waits for the object store"
        strike = self.strike(("the object store loses a request", "the object store loses an answer"))
        is_full = self.fault == "the object store is full" and original.__name__ == "put"
        if is_full or self.fault == "the object store is absent" or strike == "the object store loses a request":
            raise ObjectStoreError("lost")
        answer = original(*arguments)
        if strike:
            raise ObjectStoreError("lost")
        return answer

    @contextlib.contextmanager
    def as_the_router(self):
        self.is_shipping = True
        try:
            yield
        finally:
            self.is_shipping = False
            self.pool.revise()

    def work(self):
        self.writers.work(self.pool.roster)

    def ship(self):
        """Returns whether every log is shipped."""
        shipper = self.pool.shipper
        with self.as_the_router():
            with contextlib.suppress(EvokeError):
                shipper.own()
            try:
                shipper.recover()
                with self.writers.shipping():
                    shipper.ship_logs()
                self.counts["complete shipments"] += 1
                if self.chance.random() < 0.3:
                    shipper.ship_blocks(at_once=True)
            except EvokeError:
                return False
        return not self.pool.roster.is_recovering

    def repair(self):
        with contextlib.suppress(EvokeError):
            if self.pool.repair():
                self.counts["repairs"] += 1
                for id in self.pool.roster.draining & self.pool.stores.keys():
                    self.pool.stores.pop(id).close()
                self.pool.revise()
                self.collector.collect(frees_headers=self.ship())
                return True
        return False

    def inject(self, fault):
        pool, roster = self.pool, self.pool.roster
        victim, can_shrink = self.chance.choice(list(pool.stores)), len(roster.serving) > 4
        if fault in ("lose a request", "lose an answer", "a rival cuts in"):
            self.fault, self.calls_left = fault, self.chance.randrange(self.chance.choice([12, 40]))
        elif fault.startswith("the object store"):
            self.fault, self.calls_left = fault, self.chance.randrange(7)
        elif fault == "a store is cut off":
            self.down = victim
        elif fault == "a store restarts":
            pool.start(self.stop(victim))
        elif fault == "a store is lost" and can_shrink and not roster.absent and not roster.interim:
            self.away.append(self.stop(victim))
        elif fault == "a store drains" and can_shrink:
            pool.revise({victim: victim not in roster.draining})
        elif fault == "most stores are away":
            self.go_through_an_interim()
        elif fault == "the router restarts":
            pool.restart_router()
            self.open()
        elif fault == "two stores are lost for good":
            self.lose_two_stores()
        elif fault == "every disk is lost":
            self.lose_every_disk()
        elif len(pool.stores) < 8:  # a new store joins, or a lost one returns with what it had
            returns = self.away and self.chance.random() < 0.6
            pool.start(self.away.pop(self.chance.randrange(len(self.away))) if returns else None)
        else:
            return self.inject("a store drains" if can_shrink else "a store restarts")
        self.pool.revise()
        self.counts[fault] += 1
        steps = [self.work, self.work]
        if fault.startswith("the object store") or self.chance.random() < 0.5:
            steps.append(self.ship)
        if self.chance.random() < 0.25:
            steps.append(self.repair)
        for step in self.chance.sample(steps, len(steps)):
            step()
        self.fault = self.down = None

    def go_through_an_interim(self):
        """The stores return one by one, and one that stayed is cut off meanwhile."""
        pool = self.pool
        staying = self.chance.sample(pool.roster.serving, self.chance.choice([1, 1, 2]))
        paths = [self.stop(id) for id in list(pool.stores) if id not in staying]
        pool.revise()
        pool.begin_interim()
        name = f"new{pool.roster.interim.suffix}"
        self.writers.names = [*NAMES, name]
        for path in paths:
            self.writers.pools[0].update(pool.roster)
            self.writers.operate(name, 0)
            self.work()
            pool.start(path)
            pool.revise()
            self.down = self.chance.choice([None, staying[0]])
            self.writers.operate(name, self.chance.choice([0, 1, 2]))
            self.down = None

    def lose_two_stores(self):
        def left_over(name):
            copies = (store.logs.entries(pb.LogName(tenant="t", name=name)) for store in self.pool.stores.values())
            return {tuple(numbers_in(b"".join(entry.payload for entry in copy))) for copy in copies}

        for id in self.chance.sample(self.pool.roster.serving, 2):
            shutil.rmtree(self.stop(id))
        self.away.clear()
        self.writers.lose_copies(left_over)
        with self.as_the_router():
            self.pool.shipper.own()
            self.pool.give_up()
        for _ in range(2):
            self.pool.start()
        self.pool.revise()
        self.recover()

    def lose_every_disk(self):
        self.pool.close()
        shutil.rmtree(self.folder)
        self.writers.lose_copies(lambda name: set())
        self.writers.handles.clear()
        self.start_pool(self.chance.choice([4, 5, 6]))
        self.open()
        self.writers.update(self.pool.roster)
        self.recover()

    def open(self):
        with self.as_the_router():
            retry(self.pool.open)

    def recover(self):
        """Some logs are opened before the router has brought them back."""
        self.work()
        retry(self.ship)
        retry(self.repair)

    def stop(self, id):
        (store := self.pool.stores.pop(id)).close()
        return store.folder.path

    def contents(self):
        """Returns the numbers of each log, and those whose blocks are found."""
        self.writers.update(self.pool.roster)
        opened = {name: self.writers.open(name, 0) for name in list(self.writers.possible)}
        numbers = {key_of(number): number for _, state in opened.values() for number in state}
        found = {}
        with self.as_the_router():
            self.writers.pools[0].get(
                list(numbers), lambda key, _, payload: found.update({numbers[key]: bytes(payload)})
            )
        assert all(payload == payload_of([number]) for number, payload in found.items())
        return {name: state for name, (_, state) in opened.items()}, set(found)


def numbers_under(folder):
    return [number for path in folder.rglob("*") if path.is_file() for number in numbers_in(path.read_bytes())]


def test_nothing_acknowledged_is_lost_nothing_deleted_returns_and_what_was_shipped_survives(tmp_path, monkeypatch):
    monkeypatch.setattr("evoke_dist.store.link._BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr("evoke_dist.store.shipping.shipper._TOLERATED_LAG_SECONDS", math.inf)
    monkeypatch.setattr(ownership, "_EXPIRY_SECONDS", -1)
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0)
    run, original = Run(tmp_path, int(os.getenv("SEED") or 0)), Link.call
    monkeypatch.setattr(
        Link,
        "call",
        lambda link, method, request, timeout_seconds=5: run.call_store(
            original, link, method, request, timeout_seconds
        ),
    )
    for method in (Bucket.put, Bucket.delete, Bucket.sizes, Bucket.get, Bucket.get_start, Bucket.get_ranges):
        monkeypatch.setattr(Bucket, method.__name__, lambda *given, method=method: run.call_bucket(method, *given))
    try:
        faults = run.chance.choices(list(FAULTS), FAULTS.values(), k=int(os.getenv("LOG_FAULTS") or 50))
        for number, fault in enumerate(faults, 1):
            run.inject(fault)
            if number % 500 == 0:
                print(f"{number} faults", flush=True)
        retry(run.repair)
        states, blocks = run.contents()
        members = run.pool.client.members
        assert {name for name, state in states.items() if state} <= set(survey.session_names(members, "t"))
        UnfinishedErasures(members, NO_ENGINES).finish(pool_is_whole=True, has_engines=False)
        files = [store.logs.database.path for store in run.pool.stores.values()]
        run.is_shipping = True
        run.pool.stop()
        assert run.writers.deleted
        assert run.writers.deleted.isdisjoint(number for path in files for number in numbers_in(path.read_bytes()))
        held = sorted(number for state in states.values() for number in state)
        assert sorted(numbers_under(tmp_path / "bucket/logs")) == held
        assert blocks and set(numbers_under(tmp_path / "bucket/blocks")) == blocks

        run.start_pool(1)
        run.open()
        assert run.contents() == (states, blocks)
    finally:
        run.writers.close()
        run.pool.close()
    print(dict(run.counts))
    assert run.counts["acknowledged append"] > run.counts["acknowledged compact"] > 0 < run.counts["repairs"]
