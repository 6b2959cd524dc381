"""Logs in a pool that is larger than a log's group."""

import contextlib
import dataclasses

import pytest

from evoke_client.errors import FencedError, UnavailableError
from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.store import collection, placement, survey
from evoke_dist.store.members import Roster
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry.counters import Counters
from tests.store.pools import BLOCKS, KEYS, NAME

ID = placement.log_id(NAME)


@pytest.fixture
def pool(tmp_path):
    with contextlib.closing(LocalPool(tmp_path, 7)) as pool:
        yield pool


def payloads(pool):
    return [payload for _, payload in pool.client.open_log("t", "s").read()]


def delete(pool, name):
    log = pool.client.open_log("t", name)
    log.delete()
    log.erase(log.unused_keys())


def collect_twice(pool):
    collector = collection.Collector(pool.client.members, 3600, Counters())
    assert collector.collect() and collector.collect()


def headers(pool):
    return [header for store in pool.stores.values() for header in store.logs.headers() if header.epoch]


def test_an_open_needs_two_of_its_three_stores_and_none_of_the_others(pool):
    pool.client.open_log("t", "s").append("", b"1", {})
    first, second, _ = group = pool.roster.group(ID)
    for id in {*pool.stores} - {*group} | {first}:
        pool.stores[id].close()
    assert payloads(pool) == [b"1"]
    pool.stores[second].close()
    with pytest.raises(UnavailableError, match="2 of 3 stores"):
        payloads(pool)


def test_a_log_is_found_before_and_after_joins_move_its_group_and_an_outdated_writer_is_refused(pool):
    with contextlib.closing(StorePool(pool.roster)) as outdated:
        (old := outdated.open_log("t", "s")).append("", b"1", {})
        before = set(pool.roster.group(ID))
        while before & set(pool.roster.homes(ID)):
            if placement.ranked(ID, [*before, id := pool.start().folder.store_id])[0] != id:
                pool.stores.pop(id).close()
            pool.revise()
        assert survey.has_log(pool.client.members, NAME) and pool.repair()
        assert len(pool.roster.group(ID)) == 3 and payloads(pool) == [b"1"]
        with pytest.raises(FencedError):
            old.append("", b"late", {})
        with pytest.raises(UnavailableError, match="the stores have changed"):
            outdated.open_log("t", "a new one")


def test_a_compaction_keeps_the_references_and_a_replaced_writer_cannot_compact(pool):
    pool.client.put(BLOCKS[:3])
    (log := pool.client.open_log("t", "s")).append("", b"1", {1: KEYS[0], 2: KEYS[1]})
    log.append("", b"2", {2: b""}, kv_bytes=7)
    log.replace([b"a", b"b"])
    log.append("", b"c", {3: KEYS[2]}, kv_bytes=8)
    assert log.is_current() and payloads(pool) == [b"a", b"b", b"c"] and not log.is_current()
    with pytest.raises(FencedError):
        log.replace([b"x"])
    for store in pool.stores.values():
        store.tiers.flush()  # a block that reaches the disk during a collection is too new for it
    assert collection.collect(pool.client.members, 1e-9) and pool.client.has(KEYS[:3]) == {KEYS[0], KEYS[2]}


def test_a_tombstone_is_freed_and_still_fences_the_writers_before_it(pool):
    stale = pool.client.open_log("t", "s")
    delete(pool, "s")
    collect_twice(pool)
    assert headers(pool) == []
    pool.client.open_log("t", "s")
    with pytest.raises(FencedError):
        stale.append("", b"late", {})


def test_a_tombstone_stays_while_a_lost_store_could_bring_the_log_back(pool):
    pool.client.open_log("t", "s").append("", b"1", {})
    (lost := pool.stores.pop(pool.roster.homes(ID)[0])).close()
    pool.revise()
    assert pool.repair()
    for name in ("s", "made after the loss"):
        delete(pool, name)
    collect_twice(pool)
    assert {header.id for header in headers(pool)} == {ID}
    pool.start(lost.folder.path)
    pool.revise()
    assert survey.session_names(pool.client.members, "t") == []
    assert pool.repair() and payloads(pool) == []


def test_a_sweep_tells_each_store_only_of_its_own_blocks(pool, monkeypatch):
    pool.client.put(BLOCKS)
    pool.client.open_log("t", "s").append("", b"", {1: b"".join(KEYS)})
    heard = {id: set() for id in pool.stores}
    for id, store in pool.stores.items():

        def listen(parts, id=id, sweep=store.SweepBlocks):
            parts = list(parts)
            heard[id].update(key for part in parts for key in part.referenced)
            return sweep(parts)

        monkeypatch.setattr(store, "SweepBlocks", listen)
    assert collection.collect(pool.client.members, 1e-9)
    assert heard == {id: set(store.tiers.saved_keys()) for id, store in pool.stores.items()}
    assert sum(map(len, heard.values())) == 2 * len(KEYS)


def test_a_quota_is_measured_seldom_until_it_is_nearly_used_up(pool):
    pool.client.open_log("t", "s").append("", bytes(100), {})
    assert [pool.client.charge("t", 300, 1000) for _ in range(3)] == [100, 400, 100]
    assert pool.calls["MeasureTenant"] == 2 * 7


@pytest.mark.parametrize(
    ("running", "absent", "expected"), [(1, 0, True), (1, 1, False), (2, 1, True), (1, 2, False), (4, 3, True)]
)
def test_a_roster_knows_when_no_log_can_be_opened(running, absent, expected):
    ids = [str(number) for number in range(running + absent)]
    roster = Roster(dict.fromkeys(ids[:running], ""), 2, frozenset(ids[running:]), min(len(ids), 2))
    assert dataclasses.replace(roster, settled=frozenset(ids)).can_open_logs == expected
