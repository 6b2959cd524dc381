"""Seeded faults against the log protocol, on real stores in this process. LOG_FAULTS and SEED set the run."""

import contextlib
import itertools
import os
import random
import re
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.store import collection, survey
from evoke_dist.store.link import Link
from evoke_dist.store.pool import StorePool
from evoke_dist.store.unfinished import UnfinishedErasures
from evoke_dist.telemetry.counters import Counters

pytestmark = pytest.mark.timeout(0)
NAMES = [str(number) for number in range(5)]
NO_ENGINES = SimpleNamespace(forget_stale=lambda: True, keys_in_use=list)


def payload_of(numbers):
    return b"".join(b"<%d=%d>" % (number, number) for number in numbers)


def numbers_in(content):
    return [int(number) for number in re.findall(rb"<(\d+)=\1>", content)]


class Run:
    """Each log holds a list of numbers. `possible` has the lists that it may hold, given what was acknowledged."""

    def __init__(self, pool, seed):
        self.pool, self.chance, self.numbers, self.counts = pool, random.Random(seed), itertools.count(), Counter()
        self.possible = {name: {()} for name in NAMES}
        self.changes = Counter()  # by name: the acknowledged operations
        self.writers = [StorePool(pool.roster, "grpc") for _ in range(3)]  # each hears of changes when it happens to
        self.deleted = set()  # the numbers of acknowledged deletions
        self.handles, self.away, self.down = {}, [], None
        self.collector = collection.Collector(pool.client.members, 3600, Counters())
        self.calls_left, self.strike, self.lock = None, None, threading.Lock()

    def call(self, original, link, method, *arguments):
        """Stands around every call to a store. The fault strikes at a chosen one."""
        with self.lock:
            strike = self.strike if self.calls_left == 0 else None
            self.calls_left = self.calls_left - 1 if self.calls_left else None
        if link.store_id == self.down or strike == "lose a request":
            raise UnavailableError("lost")
        if strike == "a rival cuts in":
            self.operate(self.contested, self.chance.choice([0, 1, 2]))
        answer = original(link, method, *arguments)
        if strike == "lose an answer":
            raise UnavailableError("lost")
        return answer

    def operate(self, name, writer):
        self.contested = name
        with contextlib.suppress(EvokeError):
            log, state = self.handles.pop((name, writer), None) or self.open(name, writer)
            kind = self.chance.choices(["append", "compact", "delete"], [12, 3, 1])[0]
            new = {"append": (*state, next(self.numbers)), "compact": state, "delete": ()}[kind]
            was_current, changes = state in self.possible[name], self.changes[name]
            self.possible[name].add(new) if was_current else None
            if kind == "append":
                log.append("", payload_of(new[-1:]), {})
            elif kind == "compact":
                log.replace([payload_of(state)])
            else:
                log.delete()
            assert was_current, f"a writer of {name} that had missed a change was acknowledged"
            if changes == self.changes[name]:
                self.possible[name] = {new}
            elif kind == "append":  # a rival took over meanwhile, so it must have seen this
                assert new[-1] in self.last_read
            self.changes[name] += 1
            self.counts[f"acknowledged {kind}"] += 1
            if kind == "delete":
                self.deleted.update(state)
                log.erase(())
            else:
                self.handles[name, writer] = log, new

    def open(self, name, writer):
        before, changes = set(self.possible[name]), self.changes[name]
        log = self.writers[writer].open_log("t", name)
        state = self.last_read = tuple(number for _, payload in log.read() for number in numbers_in(payload))
        assert state in before | self.possible[name], f"{name} has {state}, not one of {self.possible[name]}"
        if changes == self.changes[name]:
            self.possible[name] = {state}
        self.changes[name] += 1
        return log, state

    def work(self):
        for writer in self.writers:
            if self.chance.random() < 0.4:
                writer.update(self.pool.roster)
        for _ in range(2):
            name, writer = self.chance.choice(NAMES), self.chance.choice([0, 0, 0, 1, 2])
            self.operate(name, writer)

    def repair(self):
        with contextlib.suppress(EvokeError):
            if self.pool.repair():
                self.counts["repairs"] += 1
                for id in self.pool.roster.draining & self.pool.stores.keys():
                    self.pool.stores.pop(id).close()
                self.pool.revise()
                self.collector.collect()

    def inject(self, fault):
        pool, roster = self.pool, self.pool.roster
        victim, can_shrink = self.chance.choice(list(pool.stores)), len(roster.serving) > 4
        if fault in ("lose a request", "lose an answer", "a rival cuts in"):
            self.strike, self.calls_left = fault, self.chance.randrange(12)
        elif fault == "a store is cut off":
            self.down = victim
        elif fault == "a store restarts":
            pool.start(self.stop(victim))
        elif fault == "a store is lost" and can_shrink and not roster.absent:
            self.away.append(self.stop(victim))
        elif fault == "a store drains" and can_shrink:
            pool.revise({victim: victim not in roster.draining})
        elif len(pool.stores) < 8:  # a new store joins, or a lost one returns with what it had
            pool.start(
                self.away.pop(self.chance.randrange(len(self.away)))
                if self.away and self.chance.random() < 0.6
                else None
            )
        else:
            return self.inject("a store drains" if can_shrink else "a store restarts")
        pool.revise()
        self.counts[fault] += 1
        steps = [self.work, self.work] + [self.repair] * (self.chance.random() < 0.25)
        for step in self.chance.sample(steps, len(steps)):
            step()
        self.calls_left = self.down = None

    def stop(self, id):
        (store := self.pool.stores.pop(id)).close()
        return store.folder.path


FAULTS = {
    "lose a request": 5,
    "lose an answer": 5,
    "a rival cuts in": 5,
    "a store is cut off": 3,
    "a store restarts": 1,
    "a store is lost": 1,
    "a store drains": 1,
    "a store joins": 2,
}


def test_nothing_acknowledged_is_lost_and_nothing_deleted_returns(tmp_path, monkeypatch):
    monkeypatch.setattr("evoke_dist.store.link._BACKOFF_SECONDS", 0.05)
    with contextlib.closing(LocalPool(tmp_path, 6)) as pool:
        run, original = Run(pool, int(os.getenv("SEED") or 0)), Link.call
        monkeypatch.setattr(
            Link,
            "call",
            lambda link, method, request, timeout_seconds=5: run.call(original, link, method, request, timeout_seconds),
        )
        faults = run.chance.choices(list(FAULTS), FAULTS.values(), k=int(os.getenv("LOG_FAULTS") or 60))
        for number, fault in enumerate(faults, 1):
            run.inject(fault)
            if number % 500 == 0:
                print(f"{number} faults", flush=True)
        assert pool.repair()
        run.writers[0].update(pool.roster)
        held = [name for name in NAMES if run.open(name, 0)[1]]
        assert set(held) <= set(survey.session_names(pool.client.members, "t"))
        for writer in run.writers:
            writer.close()
        UnfinishedErasures(pool.client.members, NO_ENGINES).finish(pool_is_whole=True, has_engines=False)
    in_files = {
        number for store in pool.stores.values() for number in numbers_in(store.logs.database.path.read_bytes())
    }
    assert run.deleted and not run.deleted & in_files
    print(dict(run.counts))
    assert run.counts["acknowledged append"] > run.counts["acknowledged compact"] > 0 < run.counts["repairs"]
