"""An LMDB file that overwrites what is deleted from it. The cold tier and the session logs each have one."""

import contextlib
import ctypes
import logging
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from evoke_client.errors import DamagedError, StoreError
from evoke_dist.store.disk.pages import BIG_DATA, NODE, PAGE_HEADER_BYTES, UINT64
from evoke_dist.store.disk.wiping import Wiper

DATA_FILE = "data.mdb"
LMDB_ERRORS = (lmdb.Error, MemoryError, OverflowError, SystemError)  # a corrupt value size raises the last three
WIPE_SECONDS = 5.0
_SLACK_BYTES = 4 << 20
_READER_SECONDS = 0.5  # a wipe is put off rather than wait longer for a reader, since all other calls wait with it
_PAUSE_SECONDS = 0.005  # between a wipe's steps, so that waiting writers get the lock
_log = logging.getLogger(__name__)


class Database:
    """Thread-safe. A table's handle is valid only during a transaction, because a wipe opens the file again."""

    def __init__(self, folder: Path, limit_bytes: int, *tables: str) -> None:
        self.path = folder.absolute() / DATA_FILE
        self.broken = False  # whether the file is known to be corrupt
        self.write_lock = threading.RLock()
        self._limit_bytes = limit_bytes
        self._open(tables)
        self.page_bytes: int = self._environment.stat()["psize"]
        self._wiper = Wiper(self.path, self.page_bytes, self._environment.info()["map_size"])
        self._readers: dict[object, float] = {}  # when each began
        self._readers_changed = threading.Condition()
        self._is_excluding_readers = False
        self._wiping = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._wipe_regularly, name="evoke-wipe", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def reading(self, buffers: bool = False) -> Iterator[Any]:
        reader = object()
        with self._readers_changed:
            self._readers_changed.wait_for(lambda: not self._is_excluding_readers)
            self._readers[reader] = time.monotonic()
        try:
            with self._noting_corruption(), self._environment.begin(buffers=buffers) as transaction:
                yield transaction
        finally:
            with self._readers_changed:
                del self._readers[reader]
                self._readers_changed.notify_all()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Any]:
        with self.write_lock:
            try:
                with self._noting_corruption(), self._environment.begin(write=True) as transaction:
                    yield transaction
            except LMDB_ERRORS as error:
                if not isinstance(error, lmdb.MapFullError):
                    self._wiper.record_failed_commit()
                raise
            try:
                self._wiper.record_commit()
            except (DamagedError, OSError):
                self.broken = True

    def wipe(self) -> bool:
        """Overwrites all that was deleted before this call. Returns False if it has to be tried again."""
        with self._wiping:
            if self.broken or not self._wiper.has_work:
                return not self.broken
            try:
                return self._wipe()
            except DamagedError:
                self.broken = True
            except OSError as error:
                self._wiper.has_work = True
                _log.warning("deleted data in %s was not overwritten yet: %s", self.path, error)
            return False

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._thread.join()
        if self.wipe():
            with contextlib.suppress(OSError, DamagedError):
                self._wiper.mark_wiped()
        self._environment.close()
        self._wiper.close()

    def _open(self, names: tuple[str, ...]) -> None:
        self._environment, *handles = open_database(self.path.parent, self._limit_bytes, *names)
        self.tables = dict(zip(names, handles, strict=True))

    def _wipe_regularly(self) -> None:
        while not self._closing.wait(WIPE_SECONDS):
            self.wipe()

    def _wipe(self) -> bool:
        with self.write_lock, self._excluding_readers() as is_alone:
            if not is_alone:
                return False
            self._wiper.begin_pass()
            if not self._closing.is_set():
                self._reopen()
        while True:
            with self.write_lock:
                has_more = self._wiper.step()
            self._wiper.sync()
            if not has_more:
                return True
            time.sleep(_PAUSE_SECONDS)

    def _reopen(self) -> None:
        """LMDB reuses its page buffers without clearing them, so later commits would write deleted bytes out again."""
        self._environment.close()
        try:
            self._open(tuple(self.tables))
        except StoreError as error:
            raise DamagedError(str(error)) from None

    @contextlib.contextmanager
    def _excluding_readers(self) -> Iterator[bool]:
        """Holds new readers back, and yields whether the others have ended."""
        try:
            with self._readers_changed:
                self._is_excluding_readers = True
                now = time.monotonic()
                deadline = min(self._readers.values(), default=now) + _READER_SECONDS
                is_alone = self._readers_changed.wait_for(lambda: not self._readers, deadline - now)
            yield is_alone
        finally:
            with self._readers_changed:
                self._is_excluding_readers = False
                self._readers_changed.notify_all()

    @contextlib.contextmanager
    def _noting_corruption(self) -> Iterator[None]:
        try:
            yield
        except LMDB_ERRORS as error:
            self.broken |= _is_corruption(error)
            raise


def open_database(folder: Path, limit_bytes: int, *tables: str) -> tuple[Any, ...]:
    """Returns the LMDB environment, followed by a handle for each table.

    The map has a fixed size of twice the limit, because a fragmented map rejects large values while half empty.
    """
    try:
        environment = lmdb.open(
            str(folder), map_size=2 * limit_bytes + _SLACK_BYTES, max_dbs=len(tables), mode=0o700, lib_version=0
        )
        return environment, *(environment.open_db(table.encode()) for table in tables)
    except lmdb.Error as error:
        raise StoreError(f"cannot open {folder}: {error}") from None


def _is_corruption(error: Exception) -> bool:
    """Whether the error means that the file is corrupt, rather than that the disk is full or failing."""
    return type(error) not in (lmdb.Error, lmdb.DiskError, lmdb.MapFullError, lmdb.ReadersFullError, lmdb.MemoryError)


def locate_value(cursor: Any, key: bytes, page_bytes: int) -> tuple[int | None, int]:
    """Returns a value's file offset (None unless it is on overflow pages) and size. The cursor needs `buffers=True`.

    Reading the value through LMDB would fault it in page by page, which is several times slower than the disk.
    """
    if not cursor.set_key(key):
        return None, 0
    address = np.frombuffer(cursor.key(), np.uint8).ctypes.data
    size_bytes, flags, _ = NODE.unpack(ctypes.string_at(address - NODE.size, NODE.size))
    if not flags & BIG_DATA:
        return None, size_bytes
    (page,) = UINT64.unpack(ctypes.string_at(address + len(key), UINT64.size))
    return page * page_bytes + PAGE_HEADER_BYTES, size_bytes
