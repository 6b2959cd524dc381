"""Places keys on stores by rendezvous hashing. A client needs only the list of stores, so there is no directory."""

from collections.abc import Iterable

import xxhash

from evoke_dist.blocks.keys import digest
from evoke_dist.store import interim
from evoke_dist.transport import store_pb2 as pb


def log_id(log: pb.LogName) -> bytes:
    """It keeps an interim's mark, because a tombstone has no name."""
    if log.id:
        return log.id
    mark = interim.mark_in(log.name)
    return digest(log.tenant.encode(), log.name.encode())[len(mark) :] + mark


def ranked(key: bytes, store_ids: Iterable[str]) -> list[str]:
    """Sorts the stores by preference for this key. Adding or removing a store does not reorder the others."""
    return sorted(store_ids, key=lambda store_id: xxhash.xxh3_64_intdigest(key + store_id.encode()))
