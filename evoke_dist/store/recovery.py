"""Recovers from a corrupt LMDB file when a store starts. Damage inside a value is left to the checksums."""

import contextlib
import itertools
import logging
import shutil
import time
from pathlib import Path

import lmdb

from evoke_client.errors import DamagedError, DiskError, StoreError
from evoke_dist.store.disk.database import DATA_FILE, open_database
from evoke_dist.store.disk.pages import MAIN_DB, PageReader
from evoke_dist.store.folder import DataFolder, fsync_folder
from evoke_dist.store.logs.local import HEADERS, TABLES, verify_checksum
from evoke_dist.store.tiers import cold

_BROKEN_MARKER = "broken"
_DRAFT, _REBUILT = "logs-draft", "logs-rebuilt"
_DAMAGED = "logs-damaged-"
_RECORDS_PER_COMMIT = 4096
_log = logging.getLogger(__name__)


def check_databases(folder: DataFolder) -> None:
    """Deletes a corrupt block file, which is only a cache. Rebuilds a corrupt log file, and keeps the old one."""
    try:
        if not _is_file_intact(blocks := folder.path / "blocks", cold.TABLES, thorough=False):
            _log.warning("%s is damaged, so the cold tier starts empty", blocks)
            shutil.rmtree(blocks)
        _check_logs(folder, folder.path / "logs")
    except OSError as error:
        raise StoreError(f"cannot check {error.filename or folder.path}: {error.strerror}") from None


def mark_broken(folder: Path) -> None:
    """Leaves a marker that makes the next start treat this LMDB file as corrupt."""
    with contextlib.suppress(OSError):
        (folder / _BROKEN_MARKER).touch()


def damaged_log_files(folder: Path) -> list[Path]:
    """The corrupt log files that were set aside in this data folder."""
    return list(folder.glob(f"{_DAMAGED}*"))


def remove_damaged_log_files(folder: Path) -> None:
    for path in damaged_log_files(folder):
        shutil.rmtree(path, ignore_errors=True)
        _log.warning("%s was removed, so that it cannot keep text that is erased", path)


def _check_logs(folder: DataFolder, path: Path) -> None:
    membership, draft, rebuilt = folder.load_membership(), folder.path / _DRAFT, folder.path / _REBUILT
    shutil.rmtree(draft, ignore_errors=True)
    if not rebuilt.exists():  # if it exists, the store crashed after a rebuild, just before the final rename
        if not membership.stores and (path / DATA_FILE).exists() and (path / DATA_FILE).stat().st_size == 0:
            return  # the store crashed during its very first start
        if _is_file_intact(path, TABLES, thorough=folder.had_unclean_exit):  # corruption may have caused a crash
            return
        try:
            _rebuild(path, draft)
        except (DamagedError, DiskError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            if membership.roster({}).fewest_copies == 1:
                advice = "free up space" if isinstance(error, DiskError) else "restore it from a backup or move it away"
                raise type(error)(f"{error}. No other store has its sessions: {advice}") from None
            folder.assign_new_id()  # the pool then treats the old store as lost, and re-replicates its logs
            _log.warning("%s. It was moved to %s; other stores will resend its logs", error, _set_aside(path))
            return
        draft.rename(rebuilt)
        fsync_folder(folder.path)
    if path.exists():
        _log.warning("%s was damaged, and has been rebuilt: the old file is in %s", path, _set_aside(path))
    rebuilt.rename(path)
    fsync_folder(folder.path)


def _rebuild(path: Path, draft: Path) -> None:
    """Copies the intact records to a new file. All headers must be intact: they say which logs and entries exist."""
    with (path / DATA_FILE).open("rb") as file:
        old = PageReader(file, TABLES, thorough=True)
        headers = itertools.takewhile(lambda record: record[0] == HEADERS, old.records())
        if old.check() & {MAIN_DB, HEADERS} or not all(map(_is_record_intact, headers)):
            raise DamagedError(f"{path} is too damaged to tell which sessions it has")
        try:
            _copy(old, draft, (path / DATA_FILE).stat().st_size)
        except (StoreError, lmdb.Error) as error:
            raise DiskError(f"{path} is damaged, and the disk is too full to rebuild it ({error})") from None
    fsync_folder(draft)


def _copy(old: PageReader, draft: Path, limit_bytes: int) -> None:
    environment, *tables = open_database(draft, limit_bytes, *TABLES)
    by_name = dict(zip(TABLES, tables, strict=True))
    records = filter(_is_record_intact, old.records())
    with contextlib.closing(environment):
        for first in records:
            with environment.begin(write=True) as transaction:
                for table, key, value in itertools.chain([first], itertools.islice(records, _RECORDS_PER_COMMIT)):
                    transaction.put(key, value, db=by_name[table])


def _is_record_intact(record: tuple[str, bytes, bytes]) -> bool:
    return verify_checksum(*record[1:]) is not None


def _set_aside(path: Path) -> str:
    return path.rename(path.with_name(f"{_DAMAGED}{time.time_ns()}")).name


def _is_file_intact(folder: Path, tables: tuple[str, ...], thorough: bool) -> bool:
    if not (folder / DATA_FILE).exists():
        return True
    with (folder / DATA_FILE).open("rb") as file:
        return not (folder / _BROKEN_MARKER).exists() and not PageReader(file, tables, thorough).check()
