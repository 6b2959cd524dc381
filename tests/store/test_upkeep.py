"""Rebalancing, repair and garbage collection, on several real stores."""

import dataclasses

import pytest

from evoke_client.errors import FencedError
from evoke_dist.store import collection, upkeep
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport import store_pb2 as pb
from tests.store.pools import BLOCKS, KEYS, holders, homes, log_holders, pool, read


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


def test_a_repair_gives_each_of_many_logs_its_replicas_again(stores):
    names = [f"session {number}" for number in range(50)]
    writer = pool(*stores)
    for name in names:
        writer.open_log("t", name).append("one", name.encode(), {})
    lost, *others = stores
    assert upkeep.repair_logs(pool(*others, absent=frozenset({lost.folder.store_id})).members)
    for name in names:
        copies = [store.logs.entries(pb.LogName(tenant="t", name=name)) for store in others]
        assert [entry.payload for copy in copies for entry in copy] == [name.encode()] * 2


def test_a_deleted_log_does_not_come_back_with_a_store_that_missed_it(stores):
    pool(*stores).open_log("t", "s").append("one", b"1", {})
    away, _ = log_holders(stores)
    pool(*(store for store in stores if store is not away)).open_log("t", "s").delete()
    assert upkeep.repair_logs(pool(*stores).members)
    assert log_holders(stores) == []
    assert list(pool(*stores).open_log("t", "s").read()) == []


def test_only_unreferenced_blocks_past_their_grace_are_collected_and_never_while_a_store_is_silent(stores):
    client = pool(*stores)
    client.put(BLOCKS)
    log = client.open_log("t", "s")
    log.append("one", b"", {1: KEYS[0], 2: KEYS[1] + KEYS[2], 3: KEYS[3]})
    log.append("two", b"", {3: b""})
    for store in stores:
        store.tiers.flush()
    assert collection.collect(client.members, 3600)
    assert not collection.collect(pool(*stores[1:], absent=frozenset("x")).members, 1e-9)
    assert all(len(holders(stores, key)) == 2 for key in KEYS)
    for store in stores:  # two hours pass
        uses = store.tiers.cold._uses
        uses.update({key: use._replace(touched=use.touched - 7200) for key, use in uses.items()})
    client.has(KEYS[4:5])
    assert collection.collect(client.members, 3600)
    assert read(client) == {*KEYS[:3], KEYS[4]}


def test_collections_that_keep_failing_are_logged_counted_and_then_an_error(stores, caplog):
    members = pool(*stores, absent=frozenset("x")).members
    collector = collection.Collector(members, 3600, counters := Counters())
    assert (collector.collect(pool_is_whole=False), collector.collect(), collector.error) == (False, False, None)
    assert not collector.collect() and "3 times in a row: 1 of the stores did not answer" in collector.error
    assert caplog.text.count("unused blocks were not collected") == 3
    members.update(dataclasses.replace(members.roster, absent=frozenset()))
    assert collector.collect() and not collector.error
    assert counters.counts() == {"collections/failed": 3, "collections/done": 1}
