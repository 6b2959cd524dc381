"""Several real stores behind one client."""

import contextlib
import os
import re

import psutil
import pytest

from evoke_dist.blocks.format import pack
from evoke_dist.errors import DiskError, FencedError, StoreFullError, UnavailableError
from evoke_dist.store import link, placement, upkeep
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.server import Limits, StoreServer
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import ucx
from evoke_dist.transport.ucx_connection import Connection, UcxError
from tests.rig import LIMITS, pool_of

KEYS = [number.to_bytes(32, "big") for number in range(120)]
BLOCKS = [pack(key, key * 100) for key in KEYS]
NAME = pb.LogName(tenant="t", name="s")


@pytest.fixture
def stores(tmp_path):
    stores = [StoreServer(tmp_path / str(number), LIMITS) for number in range(4)]
    yield stores
    for store in stores:
        store.close()


def pool(*stores, **roster):
    return pool_of(*stores, **{"replicas": 2, "log_copies": 2} | roster)


def read(pool, keys=KEYS):
    got = {}
    pool.get(keys, lambda key, _, payload: got.update({key: bytes(payload)}))
    assert all(payload == key * 100 for key, payload in got.items())
    return set(got)


def holders(stores, key):
    return {store.folder.store_id for store in stores if store.tiers.stat([key])[0]}


def homes(stores, key):
    return set(placement.ranked(key, [store.folder.store_id for store in stores])[:2])


def log_holders(stores):
    return [store for store in stores if store.logs.header(NAME).length]


def test_blocks_live_on_two_stores_and_survive_the_loss_of_either(stores):
    client = pool(*stores)
    client.put(BLOCKS)
    assert all(holders(stores, key) == homes(stores, key) for key in KEYS)
    stores[0].close()
    assert read(client) == client.has(KEYS) == set(KEYS)


def test_a_frozen_store_costs_one_deadline_and_its_writes_go_elsewhere(stores, monkeypatch):
    monkeypatch.setattr(link, "CONTROL_SECONDS", 0.3)
    monkeypatch.setattr(link, "_SECONDS_PER_BLOCK", 0.01)
    client = pool(*stores)
    client.put(BLOCKS[:60])
    with stores[0].tiers._lock:
        assert read(client) == set(KEYS[:60])
        assert not client.members.links[stores[0].folder.store_id].responsive
        client.put(BLOCKS[60:])
        assert all(len(holders(stores[1:], key)) == 2 for key in KEYS[60:])


@pytest.mark.parametrize(("before", "after"), [(slice(3), slice(4)), (slice(4), slice(3))], ids=["join", "loss"])
def test_rebalancing_leaves_each_block_on_just_its_replicas(stores, before, after):
    pool(*stores[before]).put(BLOCKS)
    client = pool(*stores[after])
    assert read(client) == set(KEYS)
    for store in stores[after]:
        assert upkeep.rebalance_blocks(store.tiers, store.folder.store_id, client.members)
    assert all(holders(stores[after], key) == homes(stores[after], key) for key in KEYS)


def test_a_log_outlives_a_replica_and_the_old_writer_stays_fenced(stores):
    old = pool(*stores).open_log("t", "s")
    old.append("one", b"1", {})
    lost, _ = log_holders(stores)
    others = [store for store in stores if store is not lost]
    client = pool(*others, absent=frozenset({lost.folder.store_id}))
    assert upkeep.repair_logs(client.members)
    assert len(log_holders(others)) == 2
    with pytest.raises(FencedError):
        old.append("late", b"x", {})
    client.open_log("t", "s").append("two", b"2", {})
    assert list(pool(*stores).open_log("t", "s").read()) == [("one", b"1"), ("two", b"2")]
    assert len(log_holders(stores)) == 2


def test_of_two_writers_that_choose_wholly_different_replicas_only_one_goes_on(stores, monkeypatch):
    pool(*stores[:2]).open_log("t", "s").append("one", b"1", {})
    install, rivals = ReplicatedLog._install, []

    def install_late(self, *arguments, **named):
        monkeypatch.undo()
        rivals.append(pool(*stores[:2]).open_log("t", "s"))  # its roster lacks the drain and the new stores
        install(self, *arguments, **named)

    monkeypatch.setattr(ReplicatedLog, "_install", install_late)
    with pytest.raises(FencedError):
        pool(*stores, draining=frozenset(store.folder.store_id for store in stores[:2])).open_log("t", "s")
    rivals[0].append("two", b"2", {})
    assert list(pool(*stores).open_log("t", "s").read()) == [("one", b"1"), ("two", b"2")]


def test_a_session_is_not_opened_while_silent_stores_could_hide_it(stores):
    client = pool(*stores)
    client.open_log("t", "s").append("one", b"1", {})
    for store in log_holders(stores):
        store.close()
    with pytest.raises(UnavailableError, match="2 of 4 stores do not answer"):
        client.open_log("t", "s")
    assert not upkeep.repair_logs(client.members)


def test_a_deleted_log_does_not_come_back_with_a_store_that_missed_it(stores):
    pool(*stores).open_log("t", "s").append("one", b"1", {})
    away, _ = log_holders(stores)
    pool(*(store for store in stores if store is not away)).open_log("t", "s").delete()
    assert upkeep.repair_logs(pool(*stores).members)
    assert log_holders(stores) == []
    assert list(pool(*stores).open_log("t", "s").read()) == []


def test_an_entry_that_one_full_replica_refuses_is_on_none(stores):
    log = pool(*stores).open_log("t", "s")
    log.append("one", b"1", {})
    log_holders(stores)[0].logs.limit_bytes = 20_000
    with pytest.raises(StoreFullError):
        log.append("large", bytes(50_000), {})
    log.append("two", b"2", {})
    assert list(pool(*stores).open_log("t", "s").read()) == [("one", b"1"), ("two", b"2")]


@contextlib.contextmanager
def full_disk(store):
    path = str(store.folder.path / "logs/data.mdb")
    kept = {file.fd: os.dup(file.fd) for file in psutil.Process().open_files() if file.path == path}
    with open("/dev/full", "wb") as full:
        for descriptor in kept:
            os.dup2(full.fileno(), descriptor)
    yield
    for descriptor, original in kept.items():
        os.dup2(original, descriptor)
        os.close(original)


def test_a_turn_is_refused_for_a_full_disk_only_while_no_other_store_has_room(stores):
    client, by_id = pool(*stores[:3]), {store.folder.store_id: store for store in stores[:3]}
    first, second, _ = (by_id[id] for id in placement.ranked(placement.log_id(NAME), by_id))
    log = client.open_log("t", "s")
    with full_disk(first), pytest.raises(UnavailableError, match="disk is full"):  # the caller retries this error
        log.append("", b"1", {})
    log = client.open_log("t", "s")
    with full_disk(second):
        with full_disk(first), pytest.raises(DiskError):
            log.append("", b"2", {})
        with pytest.raises(UnavailableError, match="disk is full"):  # the first is still skipped, but has room
            log.append("", b"2", {})
        client.open_log("t", "s").append("", b"3", {})
    assert [entry.payload for entry in first.logs.entries(NAME)] == [b"1", b"2", b"3"]


def test_only_unreferenced_blocks_past_their_grace_are_collected_and_never_while_a_store_is_silent(stores):
    client = pool(*stores)
    client.put(BLOCKS)
    log = client.open_log("t", "s")
    log.append("one", b"", {1: KEYS[0], 2: KEYS[1] + KEYS[2], 3: KEYS[3]})
    log.append("two", b"", {3: b""})
    for store in stores:
        store.tiers.flush()
    assert upkeep.collect(client.members, 3600)
    assert not upkeep.collect(pool(*stores[1:], absent=frozenset("x")).members, 1e-9)
    assert all(len(holders(stores, key)) == 2 for key in KEYS)
    for store in stores:  # two hours pass
        uses = store.tiers.cold._uses
        uses.update({key: use._replace(touched=use.touched - 7200) for key, use in uses.items()})
    client.has(KEYS[4:5])
    assert upkeep.collect(client.members, 3600)
    assert read(client) == {*KEYS[:3], KEYS[4]}


def test_look_ups_without_a_load_pin_nothing(tmp_path):
    store = StoreServer(tmp_path, Limits(1 << 16, 1 << 16, 1 << 16))
    client = pool_of(store)
    client.put(BLOCKS[:10])
    (connection,) = client.members.links.values()
    for _ in range(20):
        assert len(client.has(KEYS[:10])) == 10
        assert len(connection.call("LocateBlocks", pb.Wanted(keys=KEYS[:10])).locations) == 10
    client.put(BLOCKS[10:])
    store.tiers.flush()
    assert client.has(KEYS[:10]) == set()
    store.close()


@pytest.mark.parametrize("trouble", [None, "missing", "settings", "broken"])
def test_grpc_carries_the_blocks_when_ucx_cannot_and_says_why(stores, monkeypatch, trouble):
    pytest.importorskip("libucx")

    def fail(*_):
        raise UcxError("ucxx is not installed" if trouble == "missing" else "the link broke")

    class Odd(Connection):
        def __init__(self, host):
            super().__init__(host)
            self.settings = "8k 8k"

    if trouble:
        monkeypatch.setattr(
            *{
                "missing": (ucx, "Connection", fail),
                "settings": (ucx, "Connection", Odd),
                "broken": (Connection, "receive", fail),
            }[trouble]
        )
    client = pool_of(stores[0], transport="ucx")
    client.put(BLOCKS)
    assert read(client) == set(KEYS)
    (carrier,) = client.moved_bytes()
    reasons = {"missing": "not installed", "settings": "segment sizes differ", "broken": "broke|UCXX"}
    assert re.match(rf"grpc \(.*({reasons[trouble]})" if trouble else "ucx$", carrier)  # either end may notice first
