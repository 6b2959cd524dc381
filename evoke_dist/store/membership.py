"""Which stores may hold logs. The router revises this record, and every store saves it for the next router."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from evoke_dist.store.interim import Interim, new_suffix
from evoke_dist.store.members import Roster


@dataclass(frozen=True)
class Membership:
    """The field names are part of the stored format."""

    version: int = 0
    stores: tuple[str, ...] = ()
    log_copies: int = 1
    draining: tuple[str, ...] = ()  # stores being emptied; the engines on their nodes get no sessions
    settled: tuple[str, ...] = ()  # as in Roster
    replicas: int = 1
    lost_version: int = 0  # the last version that gave up on an absent store
    object_store: str = ""  # the URL of an object store, once the pool has every log that was shipped there
    interim: Interim | None = None  # until the next repair

    def revised(self, running: Collection[str], replicas: int, drains: Mapping[str, bool]) -> "Membership":
        """Adds the stores that have joined. `drains` starts or undoes the drain of some stores."""
        draining = {id for id in (*self.draining, *drains) if drains.get(id, True)}
        stores = {*self.stores, *({*running} - draining)}
        if draining:
            replicas = max(min(replicas, len(stores - draining)), 1)
        interim = self.interim
        if interim:
            interim = dataclasses.replace(interim, stores=tuple(sorted({*interim.stores, *running})))
        return self._with(
            interim=interim,
            stores=tuple(sorted(stores)),
            log_copies=min(self.log_copies, replicas),
            draining=tuple(sorted(draining)),
            settled=tuple(sorted({*self.settled} - draining)) if replicas == self.replicas else (),
            replicas=replicas,
        )

    def repaired(self, roster: Roster) -> "Membership":
        """Records that a repair has moved every log to its homes in this roster. It is void if that is outdated."""
        if roster.version != self.version:
            return self
        serving, lost = tuple(sorted(roster.serving)), self.version + 1 if roster.absent else self.lost_version
        log_copies = min(self.replicas, len(serving))
        return self._with(stores=serving, settled=serving, log_copies=log_copies, lost_version=lost, interim=None)

    def with_interim(self, running: Collection[str]) -> "Membership":
        """Lets new logs start on the running stores, and gives up on no other."""
        serving = tuple(sorted({*running}.difference(self.draining)))
        if self.interim or not serving:
            return self
        suffix = new_suffix(self.version + 1, serving[0])
        log_copies = min(self.log_copies, len(serving))
        return self._with(interim=Interim(suffix, tuple(sorted(running)), serving, log_copies))

    def without(self, absent: Collection[str]) -> "Membership":
        """Gives up on absent stores before a repair, so a log may have only one copy left."""
        stores, settled = (tuple(id for id in ids if id not in absent) for ids in (self.stores, self.settled))
        if not absent:
            return self
        return self._with(stores=stores, settled=settled, log_copies=1, lost_version=self.version + 1, object_store="")

    def succeeding(self, version: int) -> "Membership":
        """Takes the place of another pool, as if it had given up on all that pool's stores."""
        return dataclasses.replace(self, version=version, lost_version=version, object_store="")

    def recovered_from(self, object_store: str) -> "Membership":
        return self._with(object_store=object_store)

    def gave_up_on(self, store_id: str, earlier: "Membership") -> bool:
        """Whether the pool may have gone on without this store since the earlier membership."""
        return store_id in earlier.stores and store_id not in self.settled and self.lost_version > earlier.version

    def roster(self, addresses: Mapping[str, str], secret: str = "") -> Roster:
        """`addresses` are those of the running stores."""
        return Roster(
            addresses,
            self.replicas,
            frozenset(self.stores) - addresses.keys(),
            self.log_copies,
            frozenset(self.draining),
            secret,
            frozenset(self.settled),
            self.version,
            self.lost_version,
            interim=self.interim,
        )

    def _with(self, **fields: Any) -> "Membership":
        wanted = dataclasses.replace(self, **fields)
        return self if wanted == self else dataclasses.replace(wanted, version=self.version + 1)
