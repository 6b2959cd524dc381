"""LMDB helpers that the cold tier and the session logs share."""

import ctypes
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from evoke_dist.errors import StoreError
from evoke_dist.store.disk.pages import BIG_DATA, NODE, PAGE_HEADER_BYTES, UINT64

DATA_FILE = "data.mdb"
LMDB_ERRORS = (lmdb.Error, MemoryError, OverflowError, SystemError)  # a corrupt value size raises the last three
_SLACK_BYTES = 4 << 20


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


def is_corruption(error: Exception) -> bool:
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
