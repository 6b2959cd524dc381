"""Decides when the pool is repaired, rebalanced and collected. store/upkeep.py does the work."""

import time
from collections.abc import Callable

import ray
from ray.exceptions import RayError

from evoke_dist.actors.router.fleet import Fleet
from evoke_dist.config import Settings
from evoke_dist.store import collection, upkeep
from evoke_dist.store.members import Members, Roster
from evoke_dist.telemetry.counters import Counters

_SETTLE_SECONDS = 2.0  # until every engine has learnt of a change
_RETRY_SECONDS, _MAX_FAILURES = 5.0, 60
_RECHECK_SECONDS = 900.0  # a store that was slow for a while has missed writes
_REBALANCE_SECONDS = 3600.0
_COLLECT_SOON_SECONDS = 60.0  # after the start, and after a failure
_LONGEST_COLLECTION_GAP_SECONDS = 3600.0


class Upkeep:
    """`step` can take a long time, so the router calls it on a thread of its own."""

    def __init__(
        self, fleet: Fleet, members: Members, settings: Settings, counters: Counters, on_repair: Callable[[], None]
    ) -> None:
        self._fleet, self._members, self._settings, self._on_repair = fleet, members, settings, on_repair
        self._seen: object = None
        self._repaired: object = None
        self._repair_at, self._failures = 0.0, 0
        self._collector = collection.Collector(members, settings.collect_after_seconds, counters)
        self._collect_within(_COLLECT_SOON_SECONDS)

    @property
    def whole(self) -> bool:
        """Whether every block and log has all its replicas on the running stores."""
        return self._repaired == _layout(self._fleet.roster)

    @property
    def errors(self) -> list[str]:
        stuck = (
            f"the pool's repair failed {self._failures} times in a row, and is now tried every {_RECHECK_SECONDS:g} s"
        )
        return list(filter(None, (self._collector.error, stuck if self._failures >= _MAX_FAILURES else None)))

    def again(self) -> None:
        if self.whole:
            self._repaired, self._repair_at = None, 0.0

    def step(self) -> None:
        roster, now = self._members.roster, time.monotonic()
        if (layout := _layout(roster), roster.absent) != self._seen:
            self._seen, self._repaired, self._failures = (layout, roster.absent), None, 0
            self._repair_at = now + (self._settings.repair_after_seconds if roster.absent else _SETTLE_SECONDS)
        if self._repaired and roster.settled != set(roster.serving):  # the repair's record is on its way, or was void
            self._repair_at = min(self._repair_at, now + _RETRY_SECONDS)
        if roster.serving and now >= self._repair_at:
            done = upkeep.repair_logs(self._members) and _layout(self._members.roster) == layout
            if done:
                self._fleet.record_repair(roster)
            self._on_repair()
            done = done and self._rebalance(roster)
            self._failures = 0 if done else self._failures + 1
            self._repair_at = time.monotonic() + (
                _RETRY_SECONDS if 0 < self._failures < _MAX_FAILURES else _RECHECK_SECONDS
            )
            self._repaired = layout if done else None
        if now >= self._collect_at:
            shipper = self._fleet.shipper
            collected = self._collector.collect(self.whole, frees_headers=not shipper or shipper.is_current)
            self._collect_within(_LONGEST_COLLECTION_GAP_SECONDS if collected else _COLLECT_SOON_SECONDS)

    def _collect_within(self, seconds: float) -> None:
        self._collect_at = time.monotonic() + min(self._settings.collect_after_seconds / 2, seconds)

    def _rebalance(self, roster: Roster) -> bool:
        """Gives up if the set of stores changes, because a frozen store would never answer."""
        stores = [store for store in self._fleet.stores.values() if store.state.store_id in roster.addresses]
        calls = [store.handle.rebalance.remote(roster) for store in stores]
        deadline = time.monotonic() + _REBALANCE_SECONDS
        while ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
            if time.monotonic() > deadline or _layout(self._members.roster) != _layout(roster):
                return False
        try:
            return all(ray.get(calls))
        except RayError:
            return False


def _layout(roster: Roster) -> object:
    return frozenset(roster.addresses.items()), roster.draining
