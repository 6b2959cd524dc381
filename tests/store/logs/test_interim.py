"""New logs while two of three stores are absent."""

import contextlib

import pytest

from evoke_client.errors import FencedError, UnavailableError
from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.store import survey
from evoke_dist.store.interim import NeedsSuffixError
from evoke_dist.store.placement import log_id
from evoke_dist.store.pool import StorePool
from evoke_dist.transport import store_pb2 as pb


@pytest.fixture
def pool(tmp_path):
    with contextlib.closing(LocalPool(tmp_path, 3)) as pool:
        pool.client.open_log("t", "old").append("", b"before", {})
        yield pool


def stop(pool, ids):
    stopped = [pool.stores.pop(id) for id in list(ids)]
    for store in stopped:
        store.close()
    pool.revise()
    return [store.folder.path for store in stopped]


def start(pool, paths):
    for path in paths:
        pool.start(path)
    pool.revise()


def lose_the_old_log(pool):
    away = stop(pool, pool.roster.homes(log_id(pb.LogName(tenant="t", name="old"))))
    pool.begin_interim()
    return away, "new" + pool.roster.new_name_suffix


def payloads(client, name):
    return [payload for _, payload in client.open_log("t", name).read()]


def test_only_a_name_with_the_suffix_starts_and_nothing_is_lost_when_the_stores_return(pool):
    away, name = lose_the_old_log(pool)
    for other in ("old", "never used"):
        with pytest.raises(NeedsSuffixError, match="2 of its 3 stores are absent") as refused:
            pool.client.open_log("t", other)
        assert name.endswith(refused.value.suffix)
    assert not survey.has_log(pool.client.members, pb.LogName(tenant="t", name=name))
    first = pool.client.open_log("t", name)
    first.append("", b"1", {})
    pool.client.open_log("t", name).append("", b"2", {})
    with pytest.raises(FencedError):
        first.append("", b"late", {})
    assert not pool.repair()
    start(pool, away)
    assert pool.repair() and not pool.roster.interim
    stop(pool, pool.roster.homes(log_id(pb.LogName(tenant="t", name=name)))[:1])
    assert payloads(pool.client, name) == [b"1", b"2"] and payloads(pool.client, "old") == [b"before"]


def test_the_returned_stores_wait_for_the_one_that_has_the_only_copy(pool):
    with contextlib.closing(StorePool(pool.roster)) as outdated:
        away, name = lose_the_old_log(pool)
        with pytest.raises(UnavailableError, match="has not heard yet"):
            outdated.open_log("t", name)
    pool.client.open_log("t", name).append("", b"1", {})
    survivor = stop(pool, pool.stores)
    start(pool, away)
    assert payloads(pool.client, "old") == [b"before"] and not pool.repair()
    with pytest.raises(UnavailableError, match="1 of its 3 stores"):
        pool.client.open_log("t", name)
    start(pool, survivor)
    assert pool.stores[list(pool.stores)[-1]].membership.interim and payloads(pool.client, name) == [b"1"]


def test_new_nodes_do_not_stand_in_for_absent_ones(pool):
    _, name = lose_the_old_log(pool)
    start(pool, [None, None])
    assert not pool.roster.can_open_logs and name.endswith(pool.roster.new_name_suffix)
    pool.client.open_log("t", name).append("", b"1", {})
    assert sum(bool(store.logs.header(pb.LogName(tenant="t", name=name)).length) for store in pool.stores.values()) == 2


def test_another_pool_takes_such_a_name_from_a_backup(pool, tmp_path):
    _, name = lose_the_old_log(pool)
    with contextlib.closing(LocalPool(tmp_path / "other", 1)) as other:
        assert other.client.open_log("t", name).fill([pb.LogEntry(payload=b"1")])
        assert payloads(other.client, name) == [b"1"]
