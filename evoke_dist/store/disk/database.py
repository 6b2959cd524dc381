"""LMDB the way both the cold tier and the logs need it."""

import ctypes
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from evoke_dist.errors import StoreError
from evoke_dist.store.disk.pages import NODE, NUMBER, ON_OWN_PAGES, PAGE_HEADER_BYTES

PAGE_BYTES = 4096
DATA_FILE = "data.mdb"
FAILURES = (lmdb.Error, MemoryError, OverflowError, SystemError)  # the others come of a value's size that is nonsense
_SLACK_BYTES = 4 << 20


def open_database(folder: Path, limit_bytes: int, *tables: str) -> tuple[Any, ...]:
    """The environment, then its tables.

    The map is fixed, and twice the limit because a fragmented one refuses large values while half empty.
    """
    try:
        environment = lmdb.open(
            str(folder), map_size=2 * limit_bytes + _SLACK_BYTES, max_dbs=len(tables), mode=0o700, lib_version=0
        )
        return environment, *(environment.open_db(table.encode()) for table in tables)
    except lmdb.Error as error:
        raise StoreError(f"cannot open {folder}: {error}") from None


def is_broken(error: Exception) -> bool:
    """Whether the file's structure is damaged, as opposed to the disk being full or failing."""
    return type(error) not in (lmdb.Error, lmdb.DiskError, lmdb.MapFullError, lmdb.ReadersFullError, lmdb.MemoryError)


def place_of(cursor: Any, key: bytes, page_bytes: int) -> tuple[int | None, int]:
    """A value's offset in the file, if it has pages of its own, and its size. The cursor must give buffers.

    Asking LMDB for the value would fault it in page by page, several times slower than the disk can read it.
    """
    if not cursor.set_key(key):
        return None, 0
    address = np.frombuffer(cursor.key(), np.uint8).ctypes.data
    size_bytes, flags, _ = NODE.unpack(ctypes.string_at(address - NODE.size, NODE.size))
    if not flags & ON_OWN_PAGES:
        return None, size_bytes
    (page,) = NUMBER.unpack(ctypes.string_at(address + len(key), NUMBER.size))
    return page * page_bytes + PAGE_HEADER_BYTES, size_bytes
