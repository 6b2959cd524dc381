"""Recovery from a corrupt LMDB file, and from one damaged replica of a log."""

import contextlib
import os

import pytest

from evoke_client.errors import DamagedError, DiskError
from evoke_dist.blocks.format import pack
from evoke_dist.store import upkeep
from evoke_dist.store.membership import Membership
from evoke_dist.store.placement import log_id
from evoke_dist.store.recovery import mark_broken
from evoke_dist.store.server import StoreServer
from evoke_dist.transport import store_pb2 as pb
from tests.rig import LIMITS, damage_free_pages, files_limited_to, pool_of

NAME = pb.LogName(tenant="t", name="s")


def filled(folder, log_copies):
    store = StoreServer(folder, LIMITS)
    store.folder.save_membership(Membership(1, (store.folder.store_id,), log_copies))
    log = pool_of(store).open_log("t", "s")
    for number in range(8):
        log.append("", bytes(50_000), {})
        store.tiers.put(pack(bytes([number]) * 32, bytes(50_000)))
    store.close()
    return store.folder.store_id


@pytest.mark.parametrize("kept_bytes", [100, 10_000])
def test_truncated_blocks_start_empty_and_the_logs_stay(tmp_path, kept_bytes):
    id = filled(tmp_path, 1)
    os.truncate(tmp_path / "blocks/data.mdb", kept_bytes)
    store = StoreServer(tmp_path, LIMITS)
    assert (store.folder.store_id, len(store.tiers.cold), len(list(store.logs.entries(NAME)))) == (id, 0, 8)
    store.close()


@pytest.mark.parametrize("kept_bytes", [0, 9_000])
def test_a_truncated_log_file_is_set_aside_if_replicated_and_stops_the_store_if_not(tmp_path, kept_bytes):
    for copies in (1, 2):
        id = filled(folder := tmp_path / str(copies), copies)
        os.truncate(folder / "logs/data.mdb", kept_bytes)
    with pytest.raises(DamagedError, match="restore it from a backup"):
        StoreServer(tmp_path / "1", LIMITS)
    store = StoreServer(folder, LIMITS)
    assert (store.folder.store_id != id, store.logs.headers()) == (True, [])
    assert [path.stat().st_size for path in sorted(tmp_path.glob("*/logs*/data.mdb"))][::2] == [kept_bytes] * 2
    store.close()


def started(folder):
    return contextlib.closing(StoreServer(folder, LIMITS))


def payloads(store):
    return [entry.payload for entry in store.logs.entries(NAME)]


def test_a_corrupt_free_list_is_found_and_the_store_keeps_its_id(tmp_path):
    id = filled(tmp_path, 2)
    with started(tmp_path) as store:
        damage_free_pages(tmp_path / "logs/data.mdb")
        assert len(payloads(store)) == 8 and not store.needs_restart
        assert store.Verify(pb.Check()).log_file_is_broken and store.needs_restart
    damaged = (tmp_path / "logs/data.mdb").read_bytes()
    with started(tmp_path) as store:
        assert store.folder.store_id == id and store.Verify(pb.Check()) == pb.Findings(blocks=8, logs=1)
        pool = pool_of(store, absent=frozenset(["the other replica"]), log_copies=2)
        pool.open_log("t", "s").append("", b"more", {})
        assert payloads(store) == [bytes(50_000)] * 8 + [b"more"]
    assert [path.read_bytes() for path in tmp_path.glob("logs-damaged-*/data.mdb")] == [damaged]


def test_entries_that_a_rebuilt_file_lacks_come_from_the_other_replica(tmp_path):
    with started(tmp_path / "other") as other:
        with started(tmp_path / "cut") as store:
            log, id = pool_of(store, other, replicas=2).open_log("t", "s"), store.folder.store_id
            for number in range(8):
                log.append("", bytes([number]) * 50_000, {})
        os.truncate(tmp_path / "cut/logs/data.mdb", 200_000)
        with started(tmp_path / "cut") as store:
            with pytest.raises(DamagedError, match="'s' is damaged at entry"):
                payloads(store)
            assert upkeep.scrub_logs(store.logs, pool_of(store, other, replicas=2, log_copies=2).members)
            assert store.folder.store_id == id and payloads(store) == payloads(other) and len(payloads(store)) == 8


@pytest.mark.parametrize("left", ["logs logs-draft", "logs logs-rebuilt", "logs-damaged-1 logs-rebuilt"])
def test_a_store_that_died_while_rebuilding_loses_nothing(tmp_path, left):
    id, (old, new) = filled(tmp_path, 1), left.split()
    content = (tmp_path / "logs/data.mdb").read_bytes()
    (tmp_path / new).mkdir()
    (tmp_path / new / "data.mdb").write_bytes(content[:20_000] if new == "logs-draft" else content)
    damage_free_pages((tmp_path / "logs").rename(tmp_path / old) / "data.mdb")
    with started(tmp_path) as store:
        assert (store.folder.store_id, len(payloads(store)), store.logs.check_file()) == (id, 8, True)
    assert sorted(path.name.rstrip("0123456789") for path in tmp_path.glob("logs*")) == ["logs", "logs-damaged-"]


def test_without_room_to_rebuild_the_only_copy_is_left_as_it_is(tmp_path):
    filled(tmp_path, 1)
    mark_broken(tmp_path / "logs")
    with files_limited_to(100_000), pytest.raises(DiskError, match="too full to rebuild"):
        StoreServer(tmp_path, LIMITS)
    assert [path.name for path in tmp_path.glob("logs*")] == ["logs"]
    with started(tmp_path) as store:
        assert len(payloads(store)) == 8


def test_a_log_whose_header_key_is_damaged_is_not_mistaken_for_a_new_log(tmp_path):
    filled(tmp_path, 1)
    with started(tmp_path) as store:
        with store.logs.database.writing() as transaction:
            headers = store.logs.database.tables["headers"]
            transaction.put(bytes(32), transaction.pop(log_id(NAME), db=headers), db=headers)
        with pytest.raises(DamagedError, match="damaged header"):
            pool_of(store).open_log("t", "s")
        assert {header.id for header in store.logs.verify()[1]} == {bytes(32), log_id(NAME)}


@pytest.mark.parametrize("table", ["headers", "entries"])
def test_a_damaged_replica_is_repaired_by_opening_the_log_and_a_damaged_log_can_be_erased(tmp_path, table):
    def damage(store):
        with store.logs.database.writing() as transaction:
            key = log_id(NAME) + bytes(8) * (table == "entries")
            transaction.put(key, b"nonsense, and long enough", db=store.logs.database.tables[table])

    stores = [StoreServer(tmp_path / name, LIMITS) for name in "ab"]
    pool = pool_of(*stores, replicas=2, log_copies=2)
    pool.open_log("t", "s").append("one", b"1", {})
    damage(stores[0])
    assert list(pool.peek_log("t", "s")) == [b"1"] and stores[0].logs.verify()[1]
    assert list(pool.open_log("t", "s").read()) == [("one", b"1")] and not stores[0].logs.verify()[1]
    for store in stores:
        damage(store)
    with pytest.raises(DamagedError):
        pool.open_log("t", "s")
    pool.erase_log("t", "s")
    assert list(pool.open_log("t", "s").read()) == []
    for store in stores:
        store.close()
