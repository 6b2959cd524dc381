"""What a store does, as it starts, about a file that LMDB can no longer walk. Checksums find all lesser damage."""

import contextlib
import logging
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from evoke_dist.errors import DamagedError, StoreError
from evoke_dist.store.database import DATA_FILE
from evoke_dist.store.folder import DataFolder

_WALK_SECONDS = 1800
_BROKEN = "broken"
_DAMAGED = 3
_CRASHES = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGFPE)
# LMDB trusts its file, so only another process can try one safely.
_WALK = f"""
import os, sys, lmdb
folder, depth, *tables = sys.argv[1:]
try:
    environment = lmdb.open(folder, readonly=True, lock=False, max_dbs=len(tables), lib_version=0)
    needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if os.path.getsize(os.path.join(folder, "{DATA_FILE}")) < needed:  # cut short, unless those pages are free
        depth = "values"
    whole = True
    for table in tables if environment.info()["last_txnid"] >= len(tables) else ():
        with environment.begin(environment.open_db(table.encode(), create=False)) as transaction:
            cursor = transaction.cursor()
            keys = [key for key, _ in cursor] if depth == "values" else list(cursor.iternext(values=False))
            whole &= keys == sorted(keys) and len(keys) == transaction.stat()["entries"]
except (lmdb.Error, MemoryError, OverflowError, SystemError) as error:
    if isinstance(error, (lmdb.MemoryError, lmdb.DiskError)) or "denied" in str(error):
        raise
    whole = False
sys.exit(0 if whole else {_DAMAGED})
"""
_log = logging.getLogger(__name__)


def check_databases(folder: DataFolder) -> None:
    """Blocks are only a cache, and start anew. Logs do so only if other stores have them, and are never erased."""
    if not _is_whole(blocks := folder.path / "blocks", "keys", "blocks", "uses") or (blocks / _BROKEN).exists():
        _log.warning("%s is damaged, and starts empty", blocks)
        shutil.rmtree(blocks)
    logs, copied = folder.path / "logs", folder.membership().log_copies > 1
    depth = "values" if folder.was_left_in_use else "keys"  # it may have died of one
    if not folder.membership().stores and _size_bytes(logs) == 0:  # it died while making them, before it ever served
        return
    if not _is_whole(logs, depth, "headers", "entries") or (copied and (logs / _BROKEN).exists()):
        if not copied:
            raise DamagedError(
                f"{logs} is damaged, and no other store has its sessions: restore it from a backup, or move it away"
            )
        folder.renew_id()  # so that the pool counts this store as lost, and copies its logs anew
        aside = logs.rename(logs.with_name(f"logs-damaged-{time.time_ns()}"))
        _log.warning("%s is damaged: it was moved to %s, and the other replicas will fill it", logs, aside.name)


def mark_broken(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / _BROKEN).touch()


def _size_bytes(folder: Path) -> int | None:
    return (folder / DATA_FILE).stat().st_size if (folder / DATA_FILE).exists() else None


def _is_whole(folder: Path, depth: str, *tables: str) -> bool:
    if not (size_bytes := _size_bytes(folder)):
        return size_bytes is None  # LMDB would take an empty file for a new one
    command = [sys.executable, "-P", "-c", _WALK, str(folder), depth, *tables]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_WALK_SECONDS)
    except subprocess.TimeoutExpired:
        raise StoreError(f"{folder} could not be read in {_WALK_SECONDS} s") from None
    if done.returncode not in (0, _DAMAGED, *_CRASHES):
        raise StoreError(f"cannot check {folder}: {done.stderr.strip()[-200:] or done.returncode}")
    return not done.returncode
