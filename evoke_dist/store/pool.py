"""The client of the store pool: it places blocks and logs on their replicas, and reads from several at once."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from evoke_dist.api.results import Tier
from evoke_dist.blocks.format import Buffer, key_of
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store import survey
from evoke_dist.store.link import Link
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.members import Members, Roster
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.interface import Deliver

_SPARE_CHOICES = 2  # until the pool is rebalanced, a block may still be on stores that it now ranks lower
_log = logging.getLogger(__name__)


class StorePool:
    def __init__(self, roster: Roster, transport: str = "auto") -> None:
        self.members = Members(roster, transport)
        self._local_store: str | None = None

    def update(self, roster: Roster, local_store: str | None = None) -> None:
        """Of a block's replicas, the one on this node is read first."""
        self.members.update(roster)
        self._local_store = local_store

    def put(self, blocks: Sequence[Buffer]) -> None:
        """Returns once each block is on all its replicas. A store that fails is replaced by the next in rank."""
        by_key = {key: block for block in blocks if (key := key_of(block))}
        tried: set[tuple[BlockKey, Link]] = set()
        shares = defaultdict[Link, list[Buffer]](list)
        while True:
            shares.clear()
            for key, block in by_key.items():
                for link in self.members.ranked(key)[: self.members.roster.replicas]:
                    if (key, link) not in tried:
                        tried.add((key, link))
                        shares[link].append(block)
            errors = self.members.ask(shares, lambda link: link.write(shares[link])).errors
            if not errors:
                return
            _log.warning("blocks were not stored: %s", next(iter(errors.values())))

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]:
        found: set[BlockKey] = set()
        self._look_up(keys, found, lambda link, share: found.update(link.call("HasBlocks", pb.Keys(keys=share)).keys))
        return found

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        found: set[BlockKey] = set()

        def deliver_once(key: BlockKey, tier: Tier, payload: memoryview) -> None:
            if key not in found:
                found.add(key)
                deliver(key, tier, payload)

        self._look_up(keys, found, lambda link, share: link.read(share, deliver_once))

    def moved_bytes(self) -> dict[str, int]:
        return dict(self.members.moved_bytes)

    def stored_bytes(self, tenant: str) -> int:
        links, asked = [link for link in self.members.links.values() if link.responsive], pb.LogName(tenant=tenant)
        return sum(
            self.members.ask(links, lambda link: int(link.call("MeasureTenant", asked).used_bytes)).results.values()
        )

    def open_log(self, tenant: str, name: str) -> ReplicatedLog:
        return ReplicatedLog(self.members, pb.LogName(tenant=tenant, name=name))

    def erase_log(self, tenant: str, name: str) -> None:
        ReplicatedLog(self.members, pb.LogName(tenant=tenant, name=name), erases=True)

    def peek_log(self, tenant: str, name: str) -> Iterator[bytes]:
        return (entry.payload for entry in survey.read_log(self.members, tenant, name))

    def close(self) -> None:
        self.members.close()

    def _look_up(
        self, keys: Sequence[BlockKey], found: set[BlockKey], ask: Callable[[Link, list[BlockKey]], None]
    ) -> None:
        """Asks each key's best store, all stores at once, and then the next best for what `found` still lacks."""
        replicas = self.members.roster.replicas
        choices = {key: self.members.ranked(key)[: replicas + _SPARE_CHOICES] for key in keys}
        draining = [link for id, link in self.members.links.items() if id in self.members.roster.draining]
        for links in choices.values():
            links[:replicas] = sorted(links[:replicas], key=lambda link: link.store_id != self._local_store)
            if draining:  # a block may move between two looks, so its home is asked again last
                links += draining + links[:1]
        shares = defaultdict[Link, list[BlockKey]](list)
        while choices := {key: links for key, links in choices.items() if links and key not in found}:
            shares.clear()
            for key, links in choices.items():
                if (link := links.pop(0)).responsive:
                    shares[link].append(key)
            self.members.ask(shares, lambda link: ask(link, shares[link]))
