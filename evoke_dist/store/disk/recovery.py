"""What a store does, as it starts, about a file whose structure is damaged. Checksums find all lesser damage."""

import contextlib
import itertools
import logging
import shutil
import time
from pathlib import Path

import lmdb

from evoke_dist.errors import DamagedError, DiskError, StoreError
from evoke_dist.store.disk.database import DATA_FILE, open_database
from evoke_dist.store.disk.pages import CATALOGUE, Snapshot
from evoke_dist.store.folder import DataFolder, sync_names
from evoke_dist.store.logs import local as logs

_BROKEN = "broken"
_DRAFT, _REBUILT = "logs-draft", "logs-rebuilt"
_RECORDS_PER_COMMIT = 4096
_log = logging.getLogger(__name__)


def check_databases(folder: DataFolder) -> None:
    """Blocks are only a cache, and start anew. Logs are copied into a new file, and the old one is never erased."""
    try:
        if not _is_whole(blocks := folder.path / "blocks", ("blocks", "uses"), thorough=False):
            _log.warning("%s is damaged, and starts empty", blocks)
            shutil.rmtree(blocks)
        _check_logs(folder, folder.path / "logs")
    except OSError as error:
        raise StoreError(f"cannot check {error.filename or folder.path}: {error.strerror}") from None


def mark_broken(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / _BROKEN).touch()


def _check_logs(folder: DataFolder, path: Path) -> None:
    membership, draft, rebuilt = folder.membership(), folder.path / _DRAFT, folder.path / _REBUILT
    shutil.rmtree(draft, ignore_errors=True)
    if not rebuilt.exists():  # if it does, the store died just before it could put it in place
        if not membership.stores and _size_bytes(path) == 0:  # it died while making them, before it ever served
            return
        if _is_whole(path, logs.TABLES, thorough=folder.was_left_in_use):  # it may have died of the damage
            return
        try:
            _rebuild(path, draft)
        except (DamagedError, DiskError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            if membership.log_copies == 1:
                advice = "make room" if isinstance(error, DiskError) else "restore it from a backup, or move it away"
                raise type(error)(f"{error}. No other store has its sessions: {advice}") from None
            folder.renew_id()  # so that the pool counts this store as lost, and copies its logs anew
            _log.warning("%s. It was moved to %s, and the other replicas will fill it", error, _set_aside(path))
            return
        draft.rename(rebuilt)
        sync_names(folder.path)
    if path.exists():
        _log.warning("%s was damaged, and has been rebuilt: the old file is in %s", path, _set_aside(path))
    rebuilt.rename(path)
    sync_names(folder.path)


def _rebuild(path: Path, draft: Path) -> None:
    """Needs every header: the store then knows which logs it should have, and how long each is."""
    with contextlib.closing(Snapshot(path / DATA_FILE, logs.TABLES, thorough=True)) as old:
        headers = itertools.takewhile(lambda record: record[0] == logs.HEADERS, old.records())
        if old.check() & {CATALOGUE, logs.HEADERS} or not all(map(_is_intact, headers)):
            raise DamagedError(f"{path} is too damaged to tell which sessions it has")
        try:
            _copy(old, draft, _size_bytes(path) or 0)
        except (StoreError, lmdb.Error) as error:
            raise DiskError(f"{path} is damaged, and the disk is too full to rebuild it ({error})") from None
    sync_names(draft)


def _copy(old: Snapshot, draft: Path, limit_bytes: int) -> None:
    environment, *tables = open_database(draft, limit_bytes, *logs.TABLES)
    by_name = dict(zip(logs.TABLES, tables, strict=True))
    records = filter(_is_intact, old.records())
    with contextlib.closing(environment):
        for first in records:
            with environment.begin(write=True) as transaction:
                for table, key, value in itertools.chain([first], itertools.islice(records, _RECORDS_PER_COMMIT)):
                    transaction.put(key, value, db=by_name[table])


def _is_intact(record: tuple[str, bytes, bytes]) -> bool:
    return logs.checked(*record[1:]) is not None


def _set_aside(path: Path) -> str:
    return path.rename(path.with_name(f"logs-damaged-{time.time_ns()}")).name


def _size_bytes(folder: Path) -> int | None:
    return (folder / DATA_FILE).stat().st_size if (folder / DATA_FILE).exists() else None


def _is_whole(folder: Path, tables: tuple[str, ...], thorough: bool) -> bool:
    if _size_bytes(folder) is None:
        return True
    with contextlib.closing(Snapshot(folder / DATA_FILE, tables, thorough)) as snapshot:
        return not (folder / _BROKEN).exists() and not snapshot.check()
