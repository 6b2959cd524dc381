"""Erasing from a pool of real stores, some of which fail, and what the router then finishes."""

import contextlib
from concurrent.futures import Future

import pytest

from evoke_client.errors import DiskError
from evoke_dist.bench.cluster.local_pool import LocalPool
from evoke_dist.store import unfinished
from evoke_dist.store.placement import log_id
from evoke_dist.store.recovery import damaged_log_files, mark_broken
from evoke_dist.store.server import StoreServer
from tests.remains import kinds_in
from tests.rig import LIMITS, files_limited_to, pool_of
from tests.store.pools import BLOCKS, KEYS, NAME, read

OWN, SHARED, CACHED = KEYS[1:20], KEYS[20:40], KEYS[40:60]
SOUGHT = {"text": [b"The secret text."], "KV": [key * 4 for key in OWN]}


class Engines:
    """No session is open, so a compaction is all that is asked of an engine."""

    def __init__(self, pool):
        self.pool, self.compacted = pool, []

    def compact(self, session):
        self.compacted.append(session)
        log = self.pool.client.open_log(*session)
        keys = log.unused_keys()
        log.replace([b"What is left."], erases=True)
        log.erase(keys)
        (done := Future()).set_result(None)
        return done

    def forget_stale(self):
        return True

    def keys_in_use(self):
        return []


@pytest.fixture
def pool(tmp_path, monkeypatch):
    for name in ("_LOOK_SECONDS", "_CONFIRMATION_SECONDS", "_REST_PER_SECOND"):
        monkeypatch.setattr(unfinished, name, 0)
    with contextlib.closing(LocalPool(tmp_path, 4)) as pool:
        pool.client.put(BLOCKS[1:60])
        pool.client.open_log("t", "other").append("", b"", {1: b"".join(SHARED)})
        pool.client.open_log("t", "s").append("", b"The secret text.", {1: b"".join(OWN + SHARED)})
        pool.router = unfinished.UnfinishedErasures(pool.client.members, Engines(pool))
        for store in pool.stores.values():
            store.tiers.flush()
        assert kinds_in(tmp_path, SOUGHT) == {"text", "KV"}
        yield pool


def delete(pool):
    log = pool.client.open_log("t", "s")
    log.delete()
    return log.erase(log.unused_keys())


def unerased(pool):
    return [header for store in pool.stores.values() for header in store.logs.unerased_headers()]


def left_in_files(pool, folder):
    for store in pool.stores.values():
        assert store.logs.database.wipe() and store.tiers.cold.database.wipe()
    return kinds_in(folder, SOUGHT)


def test_a_deletion_erases_only_its_own_blocks_and_leaves_the_router_nothing(pool, tmp_path):
    assert delete(pool) == set(OWN) and not unerased(pool)
    pool.router.step(True)
    assert read(pool.client) == {*SHARED, *CACHED} and not left_in_files(pool, tmp_path)


def test_the_router_finishes_a_deletion_whose_engine_died_even_if_the_name_is_used_again(pool, tmp_path):
    pool.client.open_log("t", "s").delete()
    delete(pool)
    pool.client.open_log("t", "s").append("", b"A new session.", {})
    pool.router.step(False)
    assert read(pool.client) == set(SHARED) and unerased(pool)
    pool.router.step(True)
    assert not unerased(pool) and not left_in_files(pool, tmp_path)


@pytest.mark.parametrize("is_given_up", [False, True])
def test_a_store_that_was_away_erases_when_it_returns(pool, tmp_path, is_given_up):
    pool.revise()
    (away := pool.stores.pop(pool.roster.homes(log_id(NAME))[0])).close()
    pool.revise()
    if is_given_up:
        assert pool.repair()
    delete(pool)
    pool.router.step(True)
    assert bool(unerased(pool)) != is_given_up and left_in_files(pool, tmp_path) == {"text", "KV"}
    pool.start(away.folder.path)
    pool.revise()
    pool.router.step(True)
    assert not unerased(pool) and not left_in_files(pool, tmp_path) and read(pool.client) == set(SHARED)


def test_the_router_has_a_log_compacted_once_its_engine_is_overdue_and_before_a_stop(pool, tmp_path, monkeypatch):
    def remove():
        pool.client.open_log("t", "s").append("", b"", {1: b""}, removes_text=True)
        pool.client.open_log("t", "s").replace([b"The secret text."])  # as when a log has merely grown

    remove()
    pool.router.step(True)
    assert unerased(pool)
    pool.router.finish(True, True)
    assert not unerased(pool) and not left_in_files(pool, tmp_path) and read(pool.client) == {*SHARED, *CACHED}
    pool.router.step(True)
    remove()
    monkeypatch.setattr(unfinished, "_COMPACTION_SECONDS", 0)
    pool.router.step(True)
    assert not unerased(pool) and not left_in_files(pool, tmp_path)


def test_blocks_that_a_full_disk_kept_in_the_file_are_not_served_and_go_later(tmp_path):
    with contextlib.closing(StoreServer(tmp_path, LIMITS)) as store:
        pool_of(store).put(BLOCKS)
        store.tiers.flush()
        with files_limited_to(8192), pytest.raises(DiskError):
            store.tiers.erase(OWN)
        assert not read(pool_of(store), OWN)
    assert not kinds_in(tmp_path, SOUGHT)


@pytest.mark.parametrize("how", ["a log in it is deleted", "it has nothing to add"])
def test_a_damaged_log_file_does_not_outlive_what_is_erased(tmp_path, how):
    with contextlib.closing(StoreServer(tmp_path, LIMITS)) as store:
        pool_of(store).open_log("t", "s").append("", b"The secret text.", {})
    mark_broken(tmp_path / "logs")
    with contextlib.closing(StoreServer(tmp_path, LIMITS)) as store:
        pool_of(store).open_log("t", "made later").delete()
        assert damaged_log_files(tmp_path)
        if how == "it has nothing to add":
            store.remove_needless_files()
        else:
            pool_of(store).open_log("t", "s").delete()
        assert not damaged_log_files(tmp_path)


def test_an_entry_whose_key_is_damaged_goes_with_its_log(tmp_path):
    with contextlib.closing(StoreServer(tmp_path, LIMITS)) as store:
        pool_of(store).open_log("t", "s").append("", b"The secret text.", {})
        with store.logs.database.writing() as transaction:
            entries = store.logs.database.tables["entries"]
            transaction.put(bytes(40), transaction.pop(log_id(NAME) + bytes(8), db=entries), db=entries)
        pool_of(store).erase_log("t", "s")
    assert not kinds_in(tmp_path, SOUGHT)
