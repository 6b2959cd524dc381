"""Sample data and helpers for the tests that run several real stores."""

from evoke_dist.blocks.format import pack
from evoke_dist.store import placement
from evoke_dist.transport import store_pb2 as pb
from tests.rig import pool_of

KEYS = [number.to_bytes(32, "big") for number in range(120)]
BLOCKS = [pack(key, key * 100) for key in KEYS]
NAME = pb.LogName(tenant="t", name="s")


def pool(*stores, **roster):
    return pool_of(*stores, **{"replicas": 2, "log_copies": 2} | roster)


def read(pool, keys=KEYS):
    got = {}
    pool.get(keys, lambda key, _, payload: got.update({key: bytes(payload)}))
    assert all(payload == key * 100 for key, payload in got.items())
    return set(got)


def holders(stores, key):
    return {store.folder.store_id for store in stores if store.tiers.stat([key])[0]}


def homes(stores, key):
    return set(placement.ranked(key, [store.folder.store_id for store in stores])[:2])


def log_holders(stores):
    return [store for store in stores if store.logs.header(NAME).length]
