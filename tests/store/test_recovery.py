"""Files that LMDB can no longer walk, and logs of which one replica is damaged."""

import os

import pytest

from evoke_dist.blocks.format import pack
from evoke_dist.errors import DamagedError, StoreError
from evoke_dist.store.folder import Membership
from evoke_dist.store.placement import log_id
from evoke_dist.store.server import StoreServer
from evoke_dist.transport import store_pb2 as pb
from tests.rig import LIMITS, pool_of

NAME = pb.LogName(tenant="t", name="s")


def filled(folder, log_copies):
    store = StoreServer(folder, LIMITS)
    store.folder.keep_membership(Membership(1, (store.folder.store_id,), log_copies))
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


@pytest.mark.parametrize("kept_bytes", [0, 200_000])
def test_truncated_logs_are_refused_untouched_or_if_others_have_them_set_aside(tmp_path, kept_bytes):
    for copies in (1, 2):
        id = filled(folder := tmp_path / str(copies), copies)
        os.truncate(folder / "logs/data.mdb", kept_bytes)
    with pytest.raises(DamagedError, match="restore it from a backup"):
        StoreServer(tmp_path / "1", LIMITS)
    store = StoreServer(folder, LIMITS)
    assert (store.folder.store_id != id, store.logs.headers()) == (True, [])
    assert [path.stat().st_size for path in sorted(tmp_path.glob("*/logs*/data.mdb"))][::2] == [kept_bytes] * 2
    store.close()


@pytest.mark.parametrize("table", ["_headers", "_entries"])
def test_a_damaged_replica_is_mended_by_opening_the_log_and_a_damaged_log_can_be_erased(tmp_path, table):
    def damage(store):
        with store.logs._environment.begin(getattr(store.logs, table), write=True) as transaction:
            transaction.put(log_id(NAME) + bytes(8) * (table == "_entries"), b"nonsense, and long enough")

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


def test_a_store_will_not_listen_beyond_loopback_without_a_secret(tmp_path):
    with pytest.raises(StoreError, match="without the cluster's secret"):
        StoreServer(tmp_path, LIMITS, "0.0.0.0")
