"""The client of the store pool. It writes blocks and logs to their replicas, and reads from stores in parallel."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from evoke_client.api.results import Tier
from evoke_client.errors import StoreError
from evoke_dist.blocks.format import HEADER_BYTES, Buffer, key_of
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store import placement, survey
from evoke_dist.store.link import Link
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.members import Members, Roster
from evoke_dist.store.shipped_blocks import ShippedBlocks
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport.interface import Deliver

_EXTRA_CANDIDATES = 2  # until the pool is rebalanced, a block may still be on a lower-ranked store
_USAGE_SECONDS, _NEAR_QUOTA = 10.0, 0.9  # measuring asks every store, so it is not done for every turn
_log = logging.getLogger(__name__)


class StorePool:
    def __init__(self, roster: Roster, transport: str = "auto") -> None:
        self.members = Members(roster, transport)
        self._local_store: str | None = None
        self._shipped = ShippedBlocks()
        self._usage: dict[str, tuple[int, float]] = {}  # by tenant: its bytes, and when they were measured

    def update(self, roster: Roster, local_store: str | None = None) -> None:
        """Switches to a new roster. Reads try `local_store` first, if it is one of the block's replicas."""
        self.members.update(roster)
        self._local_store = local_store

    def put(self, blocks: Sequence[Buffer]) -> None:
        """Returns once each block is on all its replicas. If a store fails, the next one in rank gets its blocks.

        Raises StoreError if a block ends up on no store at all.
        """
        by_key = {key: block for block in blocks if (key := key_of(block))}
        tried: set[tuple[BlockKey, Link]] = set()
        batches, unstored, cause = defaultdict[Link, list[BlockKey]](list), set(by_key), "none of them answers"
        while True:
            batches.clear()
            for key in by_key:
                for link in self.members.ranked(key)[: self.members.roster.replicas]:
                    if (key, link) not in tried:
                        tried.add((key, link))
                        batches[link].append(key)
            errors = self.members.ask(batches, lambda link: link.write([by_key[key] for key in batches[link]])).errors
            unstored.difference_update(*(keys for link, keys in batches.items() if link.store_id not in errors))
            if not errors:
                break
            _log.warning("a store did not take its blocks: %s", cause := str(next(iter(errors.values()))))
        if unstored:
            raise StoreError(f"no store took {len(unstored)} of {len(by_key)} blocks: {cause}")

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]:
        found: set[BlockKey] = set()
        self._look_up(keys, found, lambda link, batch: found.update(link.call("HasBlocks", pb.Keys(keys=batch)).keys))
        if url := self.members.roster.object_store:
            found |= self._shipped.has(url, [key for key in keys if key not in found])
        return found

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        found: set[BlockKey] = set()

        def deliver_once(key: BlockKey, tier: Tier, payload: memoryview) -> None:
            if key not in found:
                found.add(key)
                deliver(key, tier, payload)

        def keep(blocks: dict[BlockKey, memoryview]) -> None:
            for key, block in blocks.items():
                deliver_once(key, "cold", block[HEADER_BYTES:])
            self.members.moved_bytes["object store"] += sum(map(len, blocks.values()))
            with contextlib.suppress(StoreError):
                self.put(list(blocks.values()))

        self._look_up(keys, found, lambda link, batch: link.read(batch, deliver_once))
        if url := self.members.roster.object_store:
            self._shipped.get(url, [key for key in keys if key not in found], keep)

    def moved_bytes(self) -> dict[str, int]:
        return dict(self.members.moved_bytes)

    def charge(self, tenant: str, more_bytes: int, quota_bytes: int) -> int:
        used_bytes, measured_at = self._usage.get(tenant, (quota_bytes, 0.0))
        if used_bytes + more_bytes > _NEAR_QUOTA * quota_bytes or time.monotonic() - measured_at > _USAGE_SECONDS:
            used_bytes, measured_at = self.stored_bytes(tenant), time.monotonic()
        self._usage[tenant] = used_bytes + more_bytes, measured_at
        return used_bytes

    def stored_bytes(self, tenant: str) -> int:
        request = pb.LogName(tenant=tenant)
        answers = self.members.ask(self.members.responsive(), lambda link: link.call("MeasureTenant", request))
        return sum(usage.used_bytes for usage in answers.results.values())

    def open_log(self, tenant: str, name: str) -> ReplicatedLog:
        log = ReplicatedLog(self.members, pb.LogName(tenant=tenant, name=name))
        if self.members.roster.object_store:
            self._shipped.watch(log)
        return log

    def erase_log(self, tenant: str, name: str) -> None:
        ReplicatedLog(self.members, pb.LogName(tenant=tenant, name=name), erase=True)

    def has_expired(self, tenant: str, name: str) -> bool:
        copies = survey.copies_of(self.members, pb.LogName(tenant=tenant, name=name))
        return bool(copies) and 0 < survey.newest(copies).expires_at <= time.time()

    def peek_log(self, tenant: str, name: str) -> Iterator[bytes]:
        return (entry.payload for entry in survey.read_log(self.members, tenant, name))

    def close(self) -> None:
        self.members.close()

    def _look_up(
        self, keys: Sequence[BlockKey], found: set[BlockKey], ask: Callable[[Link, list[BlockKey]], None]
    ) -> None:
        """Asks each key's first-ranked store, then the next one, until `ask` has added the key to `found`."""
        replicas = self.members.roster.replicas
        candidates = {key: self.members.ranked(key)[: replicas + _EXTRA_CANDIDATES] for key in keys}
        draining = self.members.links_to(self.members.roster.draining)
        for key, links in candidates.items():
            ids = [link.store_id for link in links + draining]
            ranked_high = placement.ranked(key, ids)[: replicas + _EXTRA_CANDIDATES] if draining else ()
            links[:replicas] = sorted(links[:replicas], key=lambda link: link.store_id != self._local_store)
            if leaving := [link for link in draining if link.store_id in ranked_high]:
                links += leaving + links[:1]  # the block may move off one meanwhile, so ask its first replica again
        batches = defaultdict[Link, list[BlockKey]](list)
        while candidates := {key: links for key, links in candidates.items() if links and key not in found}:
            batches.clear()
            for key, links in candidates.items():
                if (link := links.pop(0)).responsive:
                    batches[link].append(key)
            self.members.ask(batches, lambda link: ask(link, batches[link]))
