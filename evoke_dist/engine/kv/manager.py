"""Moves one request's blocks between the hot tier and the store."""

import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field, replace

from evoke_client.api.requests import CODECS
from evoke_client.api.results import Tier
from evoke_dist.blocks.format import HEADER_BYTES
from evoke_dist.blocks.keys import BlockKey, KeySpace
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.kv.allocator import Allocator
from evoke_dist.engine.kv.block_store import BlockStore
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.kv.parts import Part
from evoke_dist.engine.scheduler.needs import Lane, Offload, Reserve
from evoke_dist.engine.scheduler.page_pool import Lease
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.decoder import BaseDecoder
from evoke_dist.policies.interface import Policy
from evoke_dist.telemetry.counters import Counters


@dataclass
class KVStats:
    """What a request's KV has cost. `Stats` has fields of the same names."""

    prefilled_tokens: int = 0
    restored_tokens: int = 0
    prefetched_tokens: int = 0
    recomputed_tokens: int = 0
    prefill_seconds: float = 0.0
    restore_seconds: float = 0.0


@dataclass(frozen=True)
class Hybrid:
    """A model with recurrent layers."""

    decoder: BaseDecoder
    replay_tokens: int  # the most stored tokens of a prompt that run through all layers again


@dataclass(frozen=True)
class KVTiers:
    """The tiers that all of an engine's requests share."""

    pages: HotPages
    store: BlockStore
    counters: Counters
    chunk_tokens: int  # a request prefills and saves this many at a time
    draft_tokens: int = 0  # the most that a reply decodes ahead
    hybrid: Hybrid | None = None
    managers: set["KVManager"] = field(default_factory=set)  # of the requests that hold a lease

    def keys_in_use(self) -> list[BlockKey]:
        """Of the blocks that running requests have saved or reused. Any thread may call it."""
        return [key for kv in self.managers.copy() for key in kv.saved + kv.reused]

    @asynccontextmanager
    async def reserve(
        self, room: Reserve, space: KeySpace, transcript: Transcript, policy: Policy
    ) -> AsyncIterator["KVManager"]:
        """Waits for room in the hot tier, and holds it until the block ends."""
        with closing(await room) as lease, closing(Allocator(lease, transcript, policy)) as allocator:
            self.managers.add(kv := KVManager(self, room, lease, allocator, space, transcript, policy))
            try:
                yield kv
            finally:
                self.managers.remove(kv)
                for name in ("restored_tokens", "prefill_seconds", "restore_seconds"):
                    self.counters.add(f"work/{name}", getattr(kv.stats, name))
                if kv.stats.restored_tokens:
                    self.counters.observe("restore_seconds", kv.stats.restore_seconds)


class KVManager:
    def __init__(
        self,
        tiers: KVTiers,
        room: Reserve,
        lease: Lease,
        allocator: Allocator,
        space: KeySpace,
        transcript: Transcript,
        policy: Policy,
    ) -> None:
        self.pages, self.store, self.chunk_tokens = tiers.pages, tiers.store, tiers.chunk_tokens
        self.lease, self.allocator, self.space, self.transcript = lease, allocator, space, transcript
        self.budget_tokens, self.draft_tokens, self.policy = room.tokens, tiers.draft_tokens, policy
        self._room = room
        self.hybrid = tiers.hybrid
        self.counters, self._account = tiers.counters, lease.account
        self.stats, self.admitted = KVStats(), time.perf_counter()
        self.found_in: dict[BlockKey, Tier] = {}  # for the blocks that were not hot
        self.saved: list[BlockKey] = []
        self.reused: list[BlockKey] = []  # the request's log entry may refer to these without saving them again

    async def lease_for(self, tokens: int) -> None:
        """Waits for the rest of the budget, if the lease began with a part, and that does not hold so many tokens."""
        if self.lease.budget_tokens < min(tokens, self.budget_tokens):
            await replace(self._room, extends=self.lease)

    def count(self, tier: Tier, spans: Iterable[Summary]) -> None:
        """Counts needed blocks by the tier in which they were found."""
        self.counters.add(f"blocks/{tier}", sum(not span.framing for span in spans))

    async def restore(self, parts: Sequence[Part]) -> None:
        """Sets the slots of each part whose key is hot or stored. The other parts keep None."""
        hot = self._account.blocks
        self.reused += [part.key for part in parts if part.key]
        self.count("hot", (part.span for part in parts if part.key in hot))
        if wanted := {part.key: part.span for part in parts if part.key and part.key not in hot}:
            await self._fetch(wanted)
        for part in parts:
            if part.key and part.key in hot:
                part.slots = hot[part.key].slots
                if self.transcript.holds(part.span):  # the block may have been hot for a span that was removed
                    hot[part.key].span = part.span

    def adopt(self, part: Part, span: Summary) -> None:
        """Makes a computed part the KV of another span that has the same tokens."""
        part.span, span.key = span, part.key
        if part.key and (block := self._account.blocks.get(part.key)):
            block.span = span

    async def save(self, parts: Sequence[Part]) -> None:
        """Queues hot parts for the store.

        A lossy codec also rounds their hot pages, so that no answer depends on whether a block stayed hot.
        """
        if not parts:
            return
        blocks = await Offload(Lane.CPU, lambda: {part.key: self._pack(part) for part in _distinct(parts) if part.key})
        for key in blocks:
            self.lease.seal(key)
        self.saved += blocks
        for key, block in blocks.items():
            await self.store.put_packed(key, block)

    def _pack(self, part: Part) -> memoryview:
        assert part.key and part.slots is not None
        pages, table, bits = self.pages, self.pages.of(part.slots), CODECS[self.space.codec]
        # Every token attends strongly to the sink. A sealed block is rounded already, and a second time changes it.
        is_exact = self.allocator.is_sink(part) or self._account.blocks[part.key].sealed
        if is_exact or pages.payload_bytes(table, bits) >= pages.payload_bytes(table, 0):
            bits = 0
        block = pages.to_block(part.key, table, bits)
        if bits:
            pages.copy_in(table, block[HEADER_BYTES:], bits)
        return block

    async def _fetch(self, wanted: dict[BlockKey, Summary]) -> None:
        started, pages = time.perf_counter(), self.pages
        self.allocator.make_room(count_tokens(wanted.values()))
        shared = {key: span for key, span in wanted.items() if self.lease.share(key, span)}
        self.count("hot", shared.values())
        wanted = {key: span for key, span in wanted.items() if key not in shared}
        room, slots = self.lease.allocate(count_tokens(wanted.values())), {}
        for key, span in wanted.items():
            slots[key], room = room[: len(span)], room[len(span) :]
        arrived: dict[BlockKey, Tier] = {}

        def deliver(key: BlockKey, tier: Tier, payload: memoryview) -> None:
            table = pages.of(slots[key])
            for bits in (0, CODECS[self.space.codec]):
                if len(payload) == pages.payload_bytes(table, bits):
                    pages.copy_in(table, payload, bits)
                    arrived[key] = tier
                    return

        prefetched = await self.store.get(list(wanted), deliver)
        self.stats.prefetched_tokens += count_tokens(wanted[key] for key in prefetched)
        for key, span in wanted.items():
            if key in arrived:
                self.lease.keep(key, span, slots[key])
                self.lease.seal(key)
                self.stats.restored_tokens += len(span)
                self.count(arrived[key], [span])
            else:
                self.lease.free(slots[key])
        self.found_in |= arrived
        self.stats.restore_seconds += time.perf_counter() - started


def _distinct(parts: Sequence[Part]) -> Iterable[Part]:
    return {part.key: part for part in parts}.values()
