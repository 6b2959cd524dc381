"""One request's use of the hot tier: it makes room within the budget, restores blocks and saves them."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from evoke_dist.api.requests import CODECS
from evoke_dist.api.results import Tier
from evoke_dist.blocks.keys import BlockKey, KeySpace
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.executor.runner import Runner
from evoke_dist.engine.generate.trace import Traces
from evoke_dist.engine.ingest.segments import Segment
from evoke_dist.engine.kv.hot_pages import Table
from evoke_dist.engine.kv.write_behind import Backing
from evoke_dist.engine.scheduler.call import Call, Meter
from evoke_dist.engine.scheduler.page_pool import Lease, PagePool, Slots
from evoke_dist.engine.session.compressed_history import Folded
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.errors import InputError
from evoke_dist.policies.interface import Policy, Pressure
from evoke_dist.telemetry.counters import Tally

Helper = Callable[[KeySpace, Segment], int]  # reads a segment into the store; returns the tokens it prefilled


@dataclass(frozen=True)
class Runtime:
    """What all the sessions of one engine share."""

    runner: Runner
    pool: PagePool
    backing: Backing
    helpers: Callable[[], Sequence[Helper]]  # the other engines that have nothing to do
    quotas_bytes: Mapping[str, int]  # by tenant
    tally: Tally
    traces: Traces = field(default_factory=Traces)
    working: set["Workspace"] = field(default_factory=set)


class Origin(Enum):
    """Which computation of a span a working set wants."""

    STORED = auto()  # its latest, whatever that was computed behind
    IN_PLACE = auto()  # the one behind exactly what precedes it here, reused if it exists
    FRESH = auto()  # likewise, but computed now, and saved only if asked


@dataclass(eq=False, slots=True)
class Part:
    """A span's place in a working set."""

    span: Summary
    origin: Origin
    key: BlockKey | None = None
    slots: Slots | None = None
    mass: float = 0.0
    tables: Sequence[Table] | None = None  # of a token policy's cache, whose span stands only for its size


@dataclass(eq=False)
class Workspace:
    runtime: Runtime
    space: KeySpace
    lease: Lease
    transcript: Transcript
    policy: Policy
    call: Call
    remapped: set[Summary]  # logged spans whose key has changed since
    folded: Folded | None = None  # a token policy's caches, as far as this request has brought them
    meter: Meter = field(default_factory=Meter)
    tiers: dict[BlockKey, Tier] = field(default_factory=dict)  # where blocks that were not hot came from
    saved: list[BlockKey] = field(default_factory=list)
    claimed: list[BlockKey] = field(default_factory=list)  # besides those: what its log entry may come to refer to
    evicted: dict[Summary, float | None] = field(default_factory=dict)  # each block's worth when it went
    admitted: float = field(default_factory=time.perf_counter)
    on_prefill: Callable[[Sequence[Summary]], None] = lambda _: None
    _held: list[list[Part]] = field(default_factory=list)

    def __enter__(self) -> Self:
        self.runtime.working.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        """Evicts what the session will not use again, and leaves the rest in the policy's order."""
        self.runtime.working.remove(self)
        for name in ("restored_tokens", "prefill_seconds", "restore_seconds"):
            self.runtime.tally.add(f"work/{name}", getattr(self.meter, name))
        if self.meter.restored_tokens:
            self.runtime.tally.observe("restore_seconds", self.meter.restore_seconds)
        hot = self.lease.account.blocks
        self.lease.leave(key for key in self._eviction_order([]) if self.transcript.refers_to(hot[key].span))

    def count(self, tier: Tier, spans: Iterable[Summary]) -> None:
        """Blocks that were needed, by where they were found."""
        self.runtime.tally.add(f"blocks/{tier}", sum(not span.framing for span in spans))

    @contextmanager
    def holding(self, parts: list[Part]) -> Iterator[None]:
        """Nothing that is in this list, now or later, is evicted."""
        self._held.append(parts)
        try:
            yield
        finally:
            self._held.pop()

    def held_tokens(self) -> int:
        return count_tokens({part.key: part.span for part in self._needed() if part.slots is not None}.values())

    def allocate(self, tokens: int) -> Slots:
        self._make_room(tokens)
        return self.lease.allocate(tokens)

    def _make_room(self, tokens: int) -> None:
        if tokens > self.lease.room_tokens:
            pressure = self._pressure(needed := self._needed())
            for key in self._eviction_order(needed):
                if self.transcript.holds(span := self.lease.account.blocks[key].span) and not span.framing:
                    self.evicted[span] = sum(parts.values()) if (parts := self.policy.worth(span, pressure)) else None
                self.lease.evict(key)
                if tokens <= self.lease.room_tokens:
                    break

    def restore(self, parts: Sequence[Part]) -> None:
        """Gives slots to each of the parts whose key is hot or stored."""
        hot = self.lease.account.blocks
        wanted = {part.key: part.span for part in parts if part.key and part.key not in hot}
        self.claimed += [part.key for part in parts if part.key]
        self.count("hot", (part.span for part in parts if part.key in hot))
        if wanted:
            self._fetch(wanted)
        for part in parts:
            if part.key and part.key in hot:
                part.slots = hot[part.key].slots
                if self.transcript.holds(part.span):  # it may have been hot for a span that is gone
                    hot[part.key].span = part.span

    def rekey(self, span: Summary, key: BlockKey) -> None:
        if span.key != key and self.transcript.holds(span):
            self.remapped.add(span)
        span.key = key

    def adopt(self, part: Part, span: Summary) -> None:
        """Makes a computed part the KV of a span with the same tokens."""
        part.span, span.key = span, part.key
        if part.key and (block := self.lease.account.blocks.get(part.key)):
            block.span = span

    def save(self, parts: Sequence[Part]) -> None:
        """A lossy codec changes the hot pages too, so that no answer depends on whether they stayed hot."""
        pages = self.runtime.runner.pages
        for part in parts:
            assert part.key and part.slots is not None
            table, bits = pages.of(part.slots), CODECS[self.space.codec]
            is_sink = any(held[0] is part for held in self._held if held)  # every token leans on it
            if is_sink or pages.payload_bytes(table, bits) >= pages.payload_bytes(table, 0):
                bits = 0
            payload = pages.copy_out(table, bits)
            if not self.lease.account.blocks[part.key].settled:
                if bits:
                    pages.copy_in(table, payload, bits)
                self.lease.settle(part.key)
            self.runtime.backing.save(part.key, payload)
            self.saved.append(part.key)

    def ranked(self, blocks: Sequence[Summary], needed: Sequence[Part]) -> list[Summary]:
        order = self.policy.eviction_order(blocks, self._pressure(needed))
        if len(order) != len(blocks) or set(order) != set(blocks):
            raise InputError(
                f"{type(self.policy).__name__}.eviction_order must return just the blocks that it is given"
            )
        return order

    def _pressure(self, needed: Sequence[Part]) -> Pressure:
        return Pressure(self.transcript.turns, [part.span for part in needed], attention_shares(needed))

    def _needed(self) -> list[Part]:
        return [part for parts in self._held for part in parts]

    def _eviction_order(self, needed: list[Part]) -> list[BlockKey]:
        """What the session does not refer to goes first, and protected blocks, if they are stale, last."""
        kept = {part.key for part in needed if part.slots is not None or part.origin is not Origin.FRESH}
        idle = {key: block.span for key, block in self.lease.account.blocks.items() if key not in kept}
        current = {span: key for key, span in idle.items() if span.key == key and self.transcript.holds(span)}
        ranked = self.ranked([span for span in current if not self.transcript.protects(span)], needed)
        ranked += filter(self.transcript.protects, current)
        return [*(key for key, span in idle.items() if current.get(span) != key), *(current[span] for span in ranked)]

    def _fetch(self, wanted: dict[BlockKey, Summary]) -> None:
        started, pages = time.perf_counter(), self.runtime.runner.pages
        self._make_room(count_tokens(wanted.values()))
        borrowed = {key: span for key, span in wanted.items() if self.lease.borrow(key, span)}
        self.count("hot", borrowed.values())
        wanted = {key: span for key, span in wanted.items() if key not in borrowed}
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

        prefetched = self.runtime.backing.get(list(wanted), deliver)
        self.meter.prefetched_tokens += count_tokens(wanted[key] for key in prefetched)
        for key, span in wanted.items():
            if key in arrived:
                self.lease.keep(key, span, slots[key])
                self.lease.settle(key)
                self.meter.restored_tokens += len(span)
                self.count(arrived[key], [span])
            else:
                self.lease.free(slots[key])
        self.tiers |= arrived
        self.meter.restore_seconds += time.perf_counter() - started


def attention_shares(parts: Sequence[Part]) -> Mapping[Summary, float]:
    """Each block's share of the attention that text got, where 1 is an even share for its length."""
    masses: dict[Summary, float] = {}
    for part in parts:
        if not part.span.framing:
            masses[part.span] = masses.get(part.span, 0.0) + part.mass
    total = sum(masses.values())
    tokens = count_tokens(masses)
    return {span: mass / total * tokens / len(span) for span, mass in masses.items()} if total else {}
