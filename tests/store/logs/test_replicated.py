"""A session's log on several real stores."""

import contextlib
import os

import psutil
import pytest

from evoke_client.errors import DiskError, FencedError, StoreFullError, UnavailableError
from evoke_dist.store import placement, upkeep
from evoke_dist.store.logs.replicated import ReplicatedLog
from tests.store.pools import NAME, log_holders, pool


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


def test_a_writer_that_was_replaced_cannot_delete_the_log(stores):
    stale = pool(*stores).open_log("t", "s")
    stale.append("one", b"1", {})
    pool(*stores).open_log("t", "s").append("two", b"2", {})
    with pytest.raises(FencedError):
        stale.delete()
    assert list(pool(*stores).open_log("t", "s").read()) == [("one", b"1"), ("two", b"2")]
