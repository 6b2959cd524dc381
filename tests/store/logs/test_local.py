import pytest

from evoke_client.errors import FencedError, StoreError
from evoke_dist.store import survey
from evoke_dist.store.server import StoreServer
from tests.rig import LIMITS, pool_of


@pytest.fixture
def store(tmp_path):
    store = StoreServer(tmp_path, LIMITS)
    yield store
    store.close()


def test_a_new_writer_gets_the_whole_log_and_fences_the_old_one(store):
    pool = pool_of(store)
    old = pool.open_log("tenant", "../a name")
    old.append("one", b"1", {})
    new = pool.open_log("tenant", "../a name")
    with pytest.raises(FencedError):
        old.append("late", b"x", {})
    new.append("two", b"2", {})
    assert list(new.read()) == [("one", b"1"), ("two", b"2")]
    assert list(pool.open_log("another tenant", "../a name").read()) == []


def test_a_deleted_log_frees_its_space_and_its_name(store):
    pool = pool_of(store)
    log = pool.open_log("tenant", "name")
    log.append("one", bytes(100_000), {})
    assert [header.log.name for header in survey.live_logs(pool.members)] == ["name"]
    log.delete()
    assert (survey.live_logs(pool.members), store.logs.used_bytes) == ([], 0)
    assert list(pool.open_log("tenant", "name").read()) == []


def test_a_damaged_entry_is_reported_and_never_skipped(tmp_path):
    store = StoreServer(tmp_path, LIMITS)
    pool_of(store).open_log("tenant", "name").append("one", b"a payload to damage", {})
    store.close()
    file = tmp_path / "logs" / "data.mdb"
    file.write_bytes(file.read_bytes().replace(b"a payload", b"A payload"))
    store = StoreServer(tmp_path, LIMITS)
    with pytest.raises(StoreError, match="damaged at entry 0"):
        pool_of(store).open_log("tenant", "name")
    store.close()
