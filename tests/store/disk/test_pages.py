"""Compares the page reader with LMDB on healthy files, and opens a store's logs after random corruption."""

import contextlib
import random
import shutil
import struct
from collections import Counter

import lmdb
import lmdb.verify
import pytest

from evoke_client.errors import DamagedError
from evoke_dist.store.disk.database import open_database
from evoke_dist.store.disk.pages import PageReader
from evoke_dist.store.folder import DataFolder
from evoke_dist.store.logs.local import LocalLogs
from evoke_dist.store.membership import Membership
from evoke_dist.store.recovery import check_databases, mark_broken
from evoke_dist.transport import store_pb2 as pb

TABLES, LIMIT_BYTES, PAGE_BYTES = ("one", "two"), 8 << 20, 4096
SIZES = (0, 30, 300, 300, 2030, 4080, 4081, 60_000)
COMMIT_ID_OFFSETS = (144, PAGE_BYTES + 144)  # in the two meta pages
TRIALS = 50


def compare(environment, tables, path):
    with environment.begin() as transaction:
        expected = [
            (n, *record) for n, table in zip(TABLES, tables, strict=True) for record in transaction.cursor(table)
        ]
    for thorough in (False, True):
        with path.open("rb") as file:
            pages = PageReader(file, TABLES, thorough)
            assert not pages.check()
            assert list(pages.records()) == expected


@pytest.mark.parametrize("seed", range(3))
def test_files_that_lmdb_writes_pass_the_check_and_read_the_same(tmp_path, seed):
    chance, reader = random.Random(seed), None
    environment, *tables = open_database(tmp_path / "live", 1 << 20, *TABLES)
    for number in range(200):
        if chance.random() < 0.1:  # a long-lived reader makes the free list long, and fills the map
            reader = reader.abort() if reader else environment.begin()
        with contextlib.suppress(lmdb.MapFullError), environment.begin(write=True) as transaction:
            transaction.put(b"beside the tables", b"%d" % number)
            removes = chance.random()
            for _ in range(chance.choice([1, 10, 200])):
                key, table = (b"%d" % chance.randrange(300)).ljust(100, b"."), chance.choice(tables)
                if chance.random() < removes:
                    transaction.delete(key, db=table)
                else:
                    transaction.put(key, chance.randbytes(chance.choice(SIZES)), db=table)
        if not number % 10:
            compare(environment, tables, tmp_path / "live/data.mdb")
    for compact in (False, True):  # as backups are made
        (copy := tmp_path / str(compact)).mkdir()
        environment.copy(str(copy), compact=compact)
        compare(environment, tables, copy / "data.mdb")
    environment.close()


def grow(logs, kept, chance, turns):
    for _ in range(turns):
        log = pb.LogName(tenant="t", name=f"session {chance.randrange(40)}")
        header, entries = logs.header(log), kept.setdefault(log.name, [])
        if not header.epoch or chance.random() < 0.03:
            logs.install(header := pb.LogHeader(log=log, epoch=header.epoch + 1, replicas=["a" * 32] * 2), 0, [])
            entries.clear()
        payload = chance.randbytes(chance.choice([30, 300, 900, 5000]))
        logs.append(log, pb.LogEntry(epoch=header.epoch, sequence=len(entries), payload=payload))
        entries.append(payload)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with contextlib.closing(DataFolder(tmp_path_factory.mktemp("stored"))) as folder:
        folder.save_membership(Membership(1, (folder.store_id,), 2))
        with contextlib.closing(LocalLogs(folder.path / "logs", LIMIT_BYTES)) as logs:
            grow(logs, kept := {}, random.Random(0), 300)
            logs.database.wipe = lambda: False  # so that the commit before the last is whole, as after a crash
    return folder, kept


def damage(path, chance):
    """Corrupts a few bytes, mostly near the ends of pages, where the B-tree's structure is."""
    pages = range(0, len(content := bytearray(path.read_bytes())), PAGE_BYTES)
    for _ in range(chance.choice([1, 3, 20])):
        within = chance.choice([chance.randrange(160), -chance.randrange(1, 160), chance.randrange(PAGE_BYTES)])
        at = chance.choice(pages) + within % PAGE_BYTES
        if chance.random() < 0.7:
            content[at] ^= 1 << chance.randrange(8)
        else:
            content[at : at + 8] = chance.choice([b"\xff" * 8, bytes(8)])
    path.write_bytes(content[: chance.randrange(len(content))] if chance.random() < 0.05 else content)


def read_all(logs, kept):
    """Asserts that each log reads back as written or raises DamagedError. Returns the names of the damaged ones."""
    damaged = set()
    for name, payloads in kept.items():
        try:
            assert [entry.payload for entry in logs.entries(pb.LogName(tenant="t", name=name))] == payloads
        except DamagedError:
            damaged.add(name)
    return damaged


def trial(path, stored, seed):
    original, kept = stored[0], {name: [*payloads] for name, payloads in stored[1].items()}
    damage(shutil.copytree(original.path, path) / "logs/data.mdb", chance := random.Random(seed))
    with contextlib.closing(DataFolder(path)) as folder:
        check_databases(folder)
        with contextlib.closing(LocalLogs(folder.path / "logs", LIMIT_BYTES)) as logs:
            if not logs.check_file():  # this reads more than a clean start does
                mark_broken(path / "logs")
        check_databases(folder)
        if folder.store_id != original.store_id:
            return "lost"
        with contextlib.closing(LocalLogs(path / "logs", LIMIT_BYTES)) as logs:
            damaged = read_all(logs, kept)
            assert logs.check_file() and (logs.verify()[1] or not damaged)
            for name in damaged:
                logs.install(pb.LogHeader(log=pb.LogName(tenant="t", name=name), epoch=100), 0, [])
                kept[name] = []
            logs.drop_damaged(header.id for header in logs.verify()[1])
            grow(logs, kept, chance, 15)
            assert logs.check_file() and not logs.verify()[1] and not read_all(logs, kept)
    return "rebuilt" if any(path.glob("logs-damaged-*")) else "kept"


def test_a_flipped_commit_id_is_found_though_lmdb_silently_opens_the_previous_commit(tmp_path, stored):
    """The reason for the page reader: LMDB's reads, its writes and its own verifier all accept this file."""
    original, kept = stored
    path = shutil.copytree(original.path, tmp_path / "store")
    content = bytearray((path / "logs/data.mdb").read_bytes())
    commit_id, offset = min((*struct.unpack_from("=Q", content, at), at) for at in COMMIT_ID_OFFSETS)
    struct.pack_into("=Q", content, offset, commit_id ^ 1 << 20)
    (path / "logs/data.mdb").write_bytes(content)

    unchecked = shutil.copytree(path / "logs", tmp_path / "unchecked")
    assert lmdb.verify.verify(str(unchecked)) == []
    with contextlib.closing(LocalLogs(unchecked, LIMIT_BYTES)) as logs:
        assert not logs.verify()[1]
        assert sum(header.length for header in logs.headers()) == sum(map(len, kept.values())) - 1  # a turn is lost
        logs.seal(pb.LogName(tenant="t", name="writes succeed too"), 1)

    with contextlib.closing(DataFolder(path)) as folder:
        check_databases(folder)
        assert folder.store_id != original.store_id  # so the pool restores its logs from the other replica


def test_random_corruption_is_found_before_a_later_write_can_hit_it(tmp_path, stored):
    outcomes = Counter()
    for seed in range(TRIALS):
        outcomes[trial(tmp_path / "store", stored, seed)] += 1
        shutil.rmtree(tmp_path / "store")
    assert outcomes["kept"] and outcomes["rebuilt"] > outcomes["lost"] > 0
