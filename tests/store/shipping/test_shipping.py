"""These run on a folder here, and on an S3 server in tests/object_store."""

import contextlib
import os
import random

import pytest

from evoke_client.errors import DamagedError, StoreError, UnavailableError
from evoke_dist.blocks.format import pack
from evoke_dist.engine.engine import Engine
from evoke_dist.engine.inspector import EngineInspector
from evoke_dist.model.loading import load_model
from evoke_dist.store import survey
from evoke_dist.store.objects import ownership
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from evoke_dist.transport import store_pb2 as pb
from tests.local import LocalSession
from tests.rig import until

MIB = 1 << 20


def write(site, name, *payloads, tenant="t"):
    log = site.client.open_log(tenant, name)
    for payload in payloads:
        log.append("", payload, {})
    return log


def read(site, name):
    return [payload for _, payload in site.client.open_log("t", name).read()]


def add_blocks(site, log, numbers, size_bytes=1024):
    """Each block's payload repeats its key."""
    keys = [random.Random(number).randbytes(32) for number in numbers]
    site.client.put([pack(key, key * (size_bytes // 32)) for key in keys])
    log.append("", b"blocks", dict(zip(numbers, keys, strict=True)))
    return keys


def found(site, keys):
    got = {}
    site.client.get(keys, lambda key, _, payload: got.update({key: bytes(payload)}))
    assert all(payload == key * (len(payload) // 32) for key, payload in got.items())
    return set(got)


def contents(url, folder):
    bucket = Bucket(url)
    return {path: bucket.get(path) for path in bucket.sizes(folder)}


def everything(url):
    return b"".join([*contents(url, "logs").values(), *contents(url, "blocks").values()])


@pytest.fixture
def no_wait(monkeypatch):
    monkeypatch.setattr(ownership, "_EXPIRY_SECONDS", -1)
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0)


def test_a_new_pool_answers_as_the_old_one_with_nothing_recomputed(site, tiny_model, tiny_embedder):
    model = load_model(tiny_model, None, "cpu", None)
    old = site().open()
    with contextlib.closing(Engine(model, old.client, tiny_embedder)) as engine:
        session = LocalSession(engine, "s", budget=512)
        session.add(" ".join(f"Line {number} holds a fact." for number in range(120)), "facts")
        session.ask("What does line 7 hold?")
        expected = session.ask("And line 99?", remember=False).text
    old.stop()
    new = site().open()
    assert new.shipper.session_names("default") == ["s"] and not survey.live_logs(new.client.members)
    with contextlib.closing(Engine(model, new.client, tiny_embedder)) as engine:
        assert LocalSession(engine, "s").ask("And line 99?", remember=False).text == expected
        info = EngineInspector(engine).info()
    assert info.counters["blocks/cold"] and not info.counters.get("blocks/recomputed")
    assert info.moved_bytes["object store"]


def test_after_a_crash_the_shipped_turns_are_there_once(site, url, no_wait, monkeypatch):
    monkeypatch.setattr("evoke_dist.store.shipping.logs._LONGEST_CHAIN", 4)
    old = site(count=2).open()
    payloads = [b"turn %d" % number for number in range(7)]
    for payload in payloads:
        write(old, "s", payload)  # each opening is a takeover
        old.shipper.own()
        old.shipper.ship_logs()
    assert 1 < len(contents(url, "logs")) <= 4
    write(old, "s", b"too late")
    old.close()
    new = site().open()
    assert survey.has_log(new.client.members, pb.LogName(tenant="t", name="s"))
    assert read(new, "s") == payloads and read(new, "other") == []
    write(new, "s", b"next")
    new.stop()
    assert read(site().recover(), "s") == [*payloads, b"next"]


def test_a_pool_that_loses_two_of_three_stores_goes_on(site):
    pool = site(count=3, give_up_seconds=0.0).open()
    names = [str(number) for number in range(8)]
    keys = {name: add_blocks(pool, write(pool, name), [int(name)]) for name in names}
    pool.ship()
    pool.lose(2)
    assert not pool.roster.absent and pool.roster.is_recovering
    write(pool, "new", b"works")
    pool.recover()
    for name in names:
        log = pool.client.open_log("t", name)
        assert [payload for _, payload in log.read()] == [b"blocks"] and found(pool, keys[name]) == set(keys[name])


def test_stores_are_not_given_up_on_while_much_is_unshipped(site, monkeypatch):
    pool = site(count=3).open()
    monkeypatch.setattr("evoke_dist.store.shipping.shipper._TOLERATED_LAG_SECONDS", 0)
    pool.lose(2)
    assert len(pool.roster.absent) == 2


def test_erasing_reaches_the_object_store(site, url):
    old = site().open()
    log = write(old, "s", b"a secret", b"harmless")
    secret, harmless = add_blocks(old, log, [1, 2])
    doomed = add_blocks(old, write(old, "doomed", b"another secret"), [3])[0]
    old.stop()
    assert all(each in everything(url) for each in (b"a secret", b"another secret", secret, doomed))
    new = site().open()
    new.client.erase_log("t", "doomed")  # which this pool has never read
    assert new.shipper.session_names("t") == ["s"]
    log = new.client.open_log("t", "s")
    log.append("", b"removal", {1: b""}, removes_text=True)
    log.replace([b"harmless"], erases=True)
    new.recover().stop()
    assert not any(each in everything(url) for each in (b"a secret", b"another secret", b"doomed", secret, doomed))
    last = site().open()
    log = last.client.open_log("t", "s")
    assert found(last, [secret, harmless]) == {harmless}
    log.delete()
    last.recover().ship()
    assert everything(url) == b""


def test_blocks_travel_in_packs_and_stay_under_the_limit(site, url):
    old = site(limit_bytes=13 * MIB).open()
    keys = {}
    for name, numbers in (("first", range(20)), ("second", range(20, 60))):
        keys[name] = add_blocks(old, write(old, name), numbers, MIB // 4)
        old.ship()
    sizes = Bucket(url).sizes("blocks")
    assert len(sizes) == 2 and 10 * MIB < sum(sizes.values()) == old.shipper.status().used_bytes < 13 * MIB
    old.stop()
    new = site().open()
    logs = [new.client.open_log("t", name) for name in keys]
    assert new.client.has(keys["first"] + keys["second"]) == found(new, keys["second"]) == set(keys["second"])
    logs.clear()
    assert found(new, keys["second"]) == set(keys["second"])  # the pool has kept them


def test_two_pools_never_both_write(site, monkeypatch):
    monkeypatch.setattr(ownership, "RENEW_SECONDS", 0)
    first = site().open()
    log = write(first, "s", b"first")
    first.ship()
    second = site().open()
    first.ship()
    with pytest.raises(StoreError, match="in use by another EVOKE"):
        second.shipper.own()
    with pytest.raises(UnavailableError, match="object store"):
        write(second, "s", b"refused")
    monkeypatch.setattr(ownership, "_EXPIRY_SECONDS", -1)
    write(second.recover(), "s", b"second")
    second.ship()
    log.append("", b"cut off", {})
    first.shipper.ship_logs()  # it has not noticed yet
    with pytest.raises(StoreError, match="taken over"):
        first.shipper.own()
    first.revise()
    with pytest.raises(UnavailableError, match="taken over"):
        log.append("", b"refused", {})
    first.restart_router()
    with pytest.raises(StoreError, match="belongs to another service"):
        first.shipper.own()
    second.stop()
    assert read(site().recover(), "s") == [b"first", b"second"]


def test_only_a_pool_that_has_all_its_logs_starts_without_the_object_store(site, monkeypatch):
    def fail(*_):
        raise ObjectStoreError("it is absent")

    def readiness_of(pool):
        pool.shipper.start()
        until(lambda: pool.shipper.errors)
        pool.revise()
        return pool.shipper.readiness()

    known, new = site().open(), site()
    monkeypatch.setattr(Bucket, "sizes", fail)
    known.restart_router()
    assert readiness_of(known) is None and "it is absent" in str(readiness_of(new))
    write(known, "s", b"taken")
    with pytest.raises(UnavailableError, match="it is absent"):
        write(new, "s", b"refused")
    for pool in (known, new):
        pool.shipper.close()


def test_a_killed_writer_leaves_nothing_in_a_folder(tmp_path):
    unfinished = tmp_path / "logs" / ("0" * 64) / "1-1-1-0-1-0123456789abcdef#1"
    unfinished.parent.mkdir(parents=True)
    unfinished.write_text("a secret")
    assert ownership.Ownership(Bucket(f"file://{tmp_path}")).acquire(["store"], 1, bool) and not unfinished.exists()


def test_an_object_in_a_folder_is_on_disk_before_it_has_its_name(tmp_path, monkeypatch):
    def record(descriptor):
        status = os.fstat(descriptor)
        synced.append((status.st_ino, status.st_size, path.exists()))

    synced = []
    path = tmp_path / "logs" / "id" / "segment"
    monkeypatch.setattr(os, "fsync", record)
    Bucket(f"file://{tmp_path}").put("logs/id/segment", b"text")
    folders = [each.stat().st_ino for each in path.parents[:3]]
    assert [inode for inode, _, _ in synced] == [folders[2], folders[1], path.stat().st_ino, folders[0]]
    assert synced[2][1:] == (4, False) and synced[3][2]
    Bucket(f"file://{tmp_path}").delete("logs/id/segment")
    assert (synced[4][0], synced[4][2]) == (folders[0], False) and not path.parent.exists()


def test_only_one_writer_creates_an_object(url):
    assert Bucket(url).create("owners/1", b"one") and not Bucket(url).create("owners/1", b"two")
    assert Bucket(url).get("owners/1") == b"one"


def test_a_write_that_fails_after_landing_doubles_nothing(site, monkeypatch):
    old = site().open()
    log = write(old, "s", b"one")
    old.ship()
    put = Bucket.put

    def lose_the_answer(*arguments):
        put(*arguments)
        raise ObjectStoreError("lost")

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "put", lose_the_answer)
        for payload in (b"two", b"three"):
            log.append("", payload, {})
            with pytest.raises(ObjectStoreError):
                old.shipper.ship_logs()
    log.append("", b"four", {})
    old.stop()
    assert read(site().open(), "s") == [b"one", b"two", b"three", b"four"]


def test_damage_is_reported_and_can_be_deleted(site, url):
    old = site().open()
    write(old, "damaged", b"text")
    old.ship()
    path = next(iter(contents(url, "logs")))
    keys = add_blocks(old, write(old, "s"), [1, 2])
    old.stop()
    for damaged in (path, *contents(url, "blocks")):
        Bucket(url).put(damaged, Bucket(url).get(damaged)[:-1] + b"?")
    new = site().open()
    with pytest.raises(DamagedError, match="object store"):
        new.shipper.recover()
    with pytest.raises(DamagedError, match="object store"):
        read(new, "damaged")
    new.shipper.require_recovered(lambda _: True)
    log = new.client.open_log("t", "s")
    assert len(found(new, keys)) == 1 and log.is_current()
    new.client.erase_log("t", "damaged")
    assert new.recover().shipper.session_names("t") == ["s"]
