"""How new sessions start while absent stores may have every copy of some logs.

A log is opened only if no absent store can have a newer copy. A name that ends in an interim's suffix is known to have
none: nobody could open it before the interim began, and since then only the interim's stores have taken it.
"""

import re
import struct
from dataclasses import dataclass

import xxhash

from evoke_client.errors import UnavailableError

_MARK = struct.Struct(">I8s")  # the first version of the membership that has the interim, and a digest of a store's id
_SUFFIX = re.compile(rf"_interim([0-9a-f]{{{2 * _MARK.size}}})\Z")


@dataclass(frozen=True)
class Interim:
    """The field names are part of the stored format."""

    suffix: str
    stores: tuple[str, ...]  # all that have run since it began
    first_stores: tuple[str, ...]  # those that ran when it began
    log_copies: int

    def has(self, log_id: bytes) -> bool:
        return log_id.endswith(mark_in(self.suffix))


class NeedsSuffixError(UnavailableError):
    """Absent stores may have the log. A caller that is free to use another name adds `suffix` to a new one."""

    suffix: str


def new_suffix(version: int, store_id: str) -> str:
    return f"_interim{_MARK.pack(version, _digest(store_id)).hex()}"


def mark_in(name: str) -> bytes:
    """The bytes in which the id of a log with this name ends. Most names have none."""
    found = _SUFFIX.search(name)
    return bytes.fromhex(found[1]) if found else b""


def is_ahead(log_id: bytes, version: int, store_ids: set[str]) -> bool:
    """Whether the log is of an interim that these stores began after this version, and not another pool's."""
    first_version, digest = _MARK.unpack(log_id[-_MARK.size :])
    return first_version > version and digest in map(_digest, store_ids)


def _digest(store_id: str) -> bytes:
    return xxhash.xxh3_64_digest(store_id.encode())
