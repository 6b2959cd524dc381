"""Opens an LMDB environment the way both the cold tier and the logs need it."""

from pathlib import Path
from typing import Any

import lmdb

from evoke_dist.errors import StoreError

PAGE_BYTES = 4096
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
