"""Many real stores in one process, with the router's part of the pool's upkeep and none of Ray."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evoke_dist.store import upkeep
from evoke_dist.store.members import Roster
from evoke_dist.store.membership import Membership
from evoke_dist.store.pool import StorePool
from evoke_dist.store.server import Limits, StoreServer

_LIMITS = Limits(warm_bytes=1 << 20, cold_bytes=16 << 20, log_bytes=16 << 20)
_REPLICAS = 2


class WatchedStore(StoreServer):
    """Counts the calls that it gets. While `on_call` blocks, the store is silent."""

    def __init__(self, path: Path, calls: Counter[str], limits: Limits) -> None:
        self.calls = calls
        self.on_call: Callable[[], object] = lambda: None
        super().__init__(path, limits)

    def _authenticate(self, method: str, authorization: str) -> None:
        self.calls[method.rpartition("/")[2]] += 1
        self.on_call()


class LocalPool:
    def __init__(self, folder: Path, count: int, limits: Limits = _LIMITS) -> None:
        self._paths, self._limits = (folder / f"store-{number}" for number in itertools.count()), limits
        self.stores: dict[str, WatchedStore] = {}  # the running ones, by id
        self.calls, self.membership = Counter[str](), Membership()
        self.client = StorePool(Roster({}), "grpc")
        for _ in range(count):
            self.start()
        self.revise()
        self.repair()

    @property
    def roster(self) -> Roster:
        plain = self.membership.roster({id: store.address for id, store in self.stores.items()})
        return dataclasses.replace(
            plain, is_interim_saved=all(each.membership.interim for each in self.stores.values())
        )

    def start(self, path: Path | None = None) -> WatchedStore:
        store = WatchedStore(path or next(self._paths), self.calls, self._limits)
        self.stores[store.folder.store_id] = store
        return store

    def revise(self, drains: Mapping[str, bool] | None = None) -> None:
        """Does what a round of the router does."""
        for store in self.stores.values():
            store.adopt(self.membership)
        self.membership = self.membership.revised(self.stores, _REPLICAS, drains or {})
        self.client.update(self.roster)

    def begin_interim(self) -> None:
        self.membership = self.membership.with_interim(self.stores)
        self.revise()

    def repair(self) -> bool:
        """Moves logs and blocks to their homes. Returns False if that did not finish."""
        roster, members = self.roster, self.client.members
        if not upkeep.repair_logs(members):
            return False
        self.membership = self.membership.repaired(roster)
        self.revise()
        return all(upkeep.rebalance_blocks(store.tiers, id, members) for id, store in self.stores.items())

    def close(self) -> None:
        self.client.close()
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(StoreServer.close, self.stores.values()))
