"""Blocks on several real stores behind one client."""

import re

import pytest

from evoke_client.errors import StoreError
from evoke_dist.store import link
from evoke_dist.store.server import Limits, StoreServer
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import ucx
from evoke_dist.transport.ucx_connection import Connection, UcxError
from tests.rig import pool_of
from tests.store.pools import BLOCKS, KEYS, holders, homes, pool, read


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


def test_put_raises_only_if_a_block_is_on_no_store(stores):
    client = pool(*stores[:2])
    stores[0].close()
    client.put(BLOCKS[:3])
    stores[1].close()
    for each in (client, client, pool()):  # the stores fail; they are skipped for having failed; there are none
        with pytest.raises(StoreError, match="no store took 3 of 3 blocks"):
            each.put(BLOCKS[:3])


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
