"""Allocates one request's slots within its budget. To make room, it evicts blocks in the policy's order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from evoke_client.errors import InputError
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.kv.parts import Origin, Part, attention_shares
from evoke_dist.engine.scheduler.page_pool import Lease, Slots
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.policies.interface import Policy, Pressure


class Allocator:
    def __init__(self, lease: Lease, transcript: Transcript, policy: Policy) -> None:
        self._lease, self._account, self._transcript, self._policy = lease, lease.account, transcript, policy
        self._held: list[list[Part]] = []
        self.evicted: dict[Summary, float | None] = {}  # each block's score when it was evicted

    @contextmanager
    def holding(self, parts: list[Part]) -> Iterator[None]:
        """Protects these parts from eviction, and any that are added to the list later."""
        self._held.append(parts)
        try:
            yield
        finally:
            self._held.pop()

    def held_tokens(self) -> int:
        return count_tokens({part.key: part.span for part in self._needed() if part.slots is not None}.values())

    def is_sink(self, part: Part) -> bool:
        """Whether the part comes first in a working set."""
        return any(held[0] is part for held in self._held if held)

    def allocate(self, tokens: int) -> Slots:
        self.make_room(tokens)
        return self._lease.allocate(tokens)

    @contextmanager
    def scratch(self, tokens: int) -> Iterator[Slots]:
        slots = self.allocate(tokens)
        try:
            yield slots
        finally:
            self._lease.free(slots)

    def make_room(self, tokens: int) -> None:
        if tokens <= self._lease.room_tokens:
            return
        pressure = self._pressure(needed := self._needed())
        for key in self._eviction_order(needed):
            if self._transcript.holds(span := self._account.blocks[key].span) and not span.framing:
                self.evicted[span] = sum(parts.values()) if (parts := self._policy.worth(span, pressure)) else None
            self._lease.evict(key)
            if tokens <= self._lease.room_tokens:
                break

    def ranked(self, blocks: Sequence[Summary], needed: Sequence[Part]) -> list[Summary]:
        """The blocks in the policy's eviction order."""
        order = self._policy.eviction_order(blocks, self._pressure(needed))
        if len(order) != len(blocks) or set(order) != set(blocks):
            raise InputError(
                f"{type(self._policy).__name__}.eviction_order must return just the blocks that it is given"
            )
        return order

    def close(self) -> None:
        """Drops the blocks that the session does not refer to, and leaves the others hot in the policy's order."""
        order = self._eviction_order([])
        self._lease.keep_only(key for key in order if self._transcript.refers_to(self._account.blocks[key].span))

    def _pressure(self, needed: Sequence[Part]) -> Pressure:
        return Pressure(self._transcript.turns, [part.span for part in needed], attention_shares(needed))

    def _needed(self) -> list[Part]:
        return [part for parts in self._held for part in parts]

    def _eviction_order(self, needed: list[Part]) -> list[BlockKey]:
        """Outdated and temporary blocks come first, then the session's text, and protected blocks last."""
        transcript = self._transcript
        kept = {part.key for part in needed if part.slots is not None or part.origin is not Origin.FRESH}
        idle = {key: block.span for key, block in self._account.blocks.items() if key not in kept}
        current = {span: key for key, span in idle.items() if span.key == key and transcript.holds(span)}
        ranked = self.ranked([span for span in current if not transcript.protects(span)], needed)
        ranked += filter(transcript.protects, current)
        return [*(key for key, span in idle.items() if current.get(span) != key), *(current[span] for span in ranked)]
