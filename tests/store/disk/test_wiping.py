"""What is deleted from an LMDB file leaves its bytes, and nothing else is harmed."""

import contextlib
import os
import random
import re
import subprocess
import sys
import threading

import lmdb
import pytest

from evoke_dist.store.disk import database as database_module
from evoke_dist.store.disk import wiping
from evoke_dist.store.disk.database import Database, open_database
from evoke_dist.store.disk.pages import PageReader
from tests.rig import damage_free_pages, files_limited_to, until

LIMIT_BYTES = 128 << 20
SIZES = [40, 300, 1500, 2500, 4000, 9000, 200_000]  # in a leaf, on one overflow page, and on several


def opened(folder):
    return contextlib.closing(Database(folder, LIMIT_BYTES, "table"))


def value(number, size_bytes):
    """It has the number twice, so that the halves of two values cannot pass for a third."""
    return b"<%05d%05d>" % (number, number) * (size_bytes // 12)


def put(database, values):
    with database.writing() as transaction:
        for number, content in values.items():
            transaction.put(b"%d" % number, content, db=database.tables["table"])


def delete(database, numbers):
    with database.writing() as transaction:
        for number in numbers:
            transaction.delete(b"%d" % number, db=database.tables["table"])


def records(database):
    with database.reading() as transaction:
        return {int(key): content for key, content in transaction.cursor(database.tables["table"])}


def in_file(folder):
    return {int(number) for number in set(re.findall(rb"<(\d{5})\1>", (folder / "data.mdb").read_bytes()))}


def is_intact(folder):
    with (folder / "data.mdb").open("rb") as file:
        return not PageReader(file, ("table",), thorough=True).check()


@pytest.mark.parametrize("seed", range(int(os.getenv("WIPE_SEEDS") or 2)))
def test_deleted_values_leave_the_file_and_later_writes_do_not_bring_them_back(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(wiping, "_STEP_BYTES", 256 << 10)
    monkeypatch.setattr(wiping, "_STEP_TREE_PAGES", 16)
    chance, kept, wiped, count = random.Random(seed), {}, set(), 0
    for _ in range(3):
        with opened(tmp_path) as database:
            for _ in range(25):
                sizes = chance.choices(SIZES, [9, 9, 9, 9, 3, 3, 1], k=chance.choice([1, 3, 150]))
                new = {count + at: value(count + at, size_bytes) for at, size_bytes in enumerate(sizes)}
                count += len(new)
                put(database, new)
                kept |= new
                gone = chance.sample(sorted(kept), int(len(kept) * chance.choice([0, 0.05, 0.9])))
                delete(database, gone)
                for number in gone:
                    del kept[number]
                if chance.random() < 0.3:
                    assert database.wipe()
                    wiped = set(range(count)) - kept.keys()
                assert not in_file(tmp_path) & wiped
            assert records(database) == kept and not database.broken
        assert in_file(tmp_path) == kept.keys() and is_intact(tmp_path)


def test_a_wipe_costs_what_has_changed_and_not_the_whole_file(tmp_path, monkeypatch):
    with opened(tmp_path) as database:
        put(database, {number: value(number, SIZES[number % 7]) for number in range(1400)})
        delete(database, range(700))
    moved = []
    pread, pwrite = os.pread, os.pwrite
    monkeypatch.setattr(os, "pread", lambda file, size, at: moved.append(size) or pread(file, size, at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: moved.append(len(data)) or pwrite(file, data, at))
    with opened(tmp_path) as database:
        delete(database, [1001])
    assert sum(moved) < (tmp_path / "data.mdb").stat().st_size / 50 and 1001 not in in_file(tmp_path)


def test_readers_and_writers_go_on_during_wipes_and_a_slow_reader_keeps_its_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(database_module, "WIPE_SECONDS", 0.002)
    monkeypatch.setattr(database_module, "_READER_SECONDS", 0.05)
    wrong = []

    def churn(first):
        for number in range(first, first + 150):
            put(database, {number: value(number, SIZES[number % 7])})
            wrong.extend(each for each, content in records(database).items() if content != value(each, SIZES[each % 7]))
            delete(database, [number - 3])

    with opened(tmp_path) as database:
        put(database, {6: value(6, SIZES[6])})
        with database.reading() as slow:
            delete(database, [6])
            assert not database.wipe() and slow.get(b"6", db=database.tables["table"]) == value(6, SIZES[6])
        threads = [threading.Thread(target=churn, args=(first,)) for first in (1000, 2000, 3000)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(records(database)) == 9 and not wrong
        until(lambda: in_file(tmp_path) == records(database).keys(), 20)
    assert is_intact(tmp_path)


def test_what_a_killed_store_or_an_older_release_deleted_is_wiped_by_the_next(tmp_path):
    program = f"""
import os, pathlib
from evoke_dist.store.disk.database import Database
database = Database(pathlib.Path({str(tmp_path)!r}), {LIMIT_BYTES}, "table")
with database.writing() as transaction:
    transaction.delete(b"1", db=database.tables["table"])
os._exit(0)
"""
    with opened(tmp_path) as database:
        put(database, {number: value(number, 9000) for number in range(3)})
    subprocess.run([sys.executable, "-c", program], check=True)
    assert in_file(tmp_path) == {0, 1, 2}
    with opened(tmp_path):
        pass
    environment, table = open_database(tmp_path, LIMIT_BYTES, "table")
    with contextlib.closing(environment), environment.begin(table, write=True) as transaction:
        transaction.delete(b"2")
    with opened(tmp_path):
        pass
    assert in_file(tmp_path) == {0}


def test_what_a_failed_commit_wrote_is_wiped(tmp_path):
    with opened(tmp_path) as database:
        put(database, {0: value(0, 9000)})
        assert database.wipe()
        with files_limited_to(100_000), pytest.raises(lmdb.Error):
            put(database, {1: value(1, 200_000)})
        assert in_file(tmp_path) == {0, 1}
        assert database.wipe() and in_file(tmp_path) == {0}


def test_a_corrupt_file_is_not_written_to(tmp_path):
    with opened(tmp_path) as database:
        put(database, {number: value(number, 9000) for number in range(3)})
        delete(database, [1])
        damage_free_pages(tmp_path / "data.mdb")
        damaged = (tmp_path / "data.mdb").read_bytes()
        assert not database.wipe() and database.broken
    assert (tmp_path / "data.mdb").read_bytes() == damaged
