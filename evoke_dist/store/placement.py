"""Rendezvous hashing: anyone who knows the stores knows where a key lives, with no directory to ask."""

from collections.abc import Iterable

import xxhash

from evoke_dist.blocks.keys import digest
from evoke_dist.transport import store_pb2 as pb


def log_id(log: pb.LogName) -> bytes:
    return digest(log.tenant.encode(), log.name.encode())


def ranked(key: bytes, store_ids: Iterable[str]) -> list[str]:
    """The stores in this key's order of preference. A store that joins or leaves changes no others' order."""
    return sorted(store_ids, key=lambda store_id: xxhash.xxh3_64_intdigest(key + store_id.encode()))
