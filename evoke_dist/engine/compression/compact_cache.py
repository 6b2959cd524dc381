"""One cache of a token policy while it is being read into: pages that each layer and KV head keeps for itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from evoke_dist.api.requests import CODECS
from evoke_dist.blocks.keys import Tokens
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.executor.forward import Compacted, Mass, Pass
from evoke_dist.engine.kv.hot_pages import Table
from evoke_dist.engine.kv.manager import Workspace
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.errors import InputError
from evoke_dist.policies.interface import Scores, TokenPolicy


class Compaction:
    """The pages of `slots` are numbered end to end, and `_kept` says which of them hold which layer's tokens."""

    def __init__(self, work: Workspace, slots: Slots, lengths: Sequence[int]) -> None:
        self._work, self._hot = work, work.runtime.runner.pages
        self._heads = work.runtime.runner.model.decoder.shape.kv_heads
        self._pages = self._hot.of(slots).reshape(-1)
        starts = np.cumsum([0, *lengths]) * self._heads
        self._kept = [
            start + np.arange(self._heads * n).reshape(self._heads, n)
            for start, n in zip(starts, lengths, strict=False)
        ]
        self.scores = [np.zeros(kept.shape, np.float32) for kept in self._kept]

    @property
    def tables(self) -> list[Table]:
        return [self._pages[kept] for kept in self._kept]

    def read(self, policy: TokenPolicy, before: Slots, chunk: Tokens, prompt: Tokens, limits: Sequence[int]) -> None:
        """Computes a chunk behind the slots `before` and the cache, and keeps the policy's choice of both."""
        with borrowed_slots(self._work, len(chunk) + len(prompt)) as new:
            tokens, slots = np.concatenate((chunk, prompt)), np.concatenate((before, new))
            compacted, end = Compacted(len(before), len(before), self.tables), len(before) + len(chunk)
            places = np.arange(len(before), len(slots), dtype=np.int32)
            forward = self._work.runtime.runner.forward
            kind = None if len(prompt) else Mass.SUMS
            output = forward(Pass(chunk, places[: len(chunk)], slots[:end], mass=kind, compacted=compacted))
            if len(prompt):
                output = forward(Pass(prompt, places[len(chunk) :], slots, mass=Mass.PEAKS, compacted=compacted))
            self._work.meter.prefilled_tokens += len(tokens)
            arrivals = self._hot.of(new[: len(chunk)]).reshape(-1)
            numbers = len(self._pages) + np.arange(len(arrivals)).reshape(len(limits), self._heads, -1)
            for layer, (mass, limit) in enumerate(zip(output.mass, limits, strict=True)):
                attention = mass[:, len(before) : mass.shape[1] - len(prompt)]
                self._choose(policy, layer, np.hstack((self._kept[layer], numbers[layer])), attention, limit)
            self._move_in(arrivals)

    def _choose(self, policy: TokenPolicy, layer: int, held: Table, attention: Scores, limit: int) -> None:
        earlier = np.pad(self.scores[layer], ((0, 0), (0, held.shape[1] - self.scores[layer].shape[1])))
        scores = policy.score(earlier, attention).astype(np.float32)
        if held.shape[1] > limit:
            chosen = np.sort(policy.keep(scores, limit), axis=1)
            if chosen.shape != (self._heads, limit) or not np.diff(chosen).all():
                raise InputError(f"{type(policy).__name__}.keep must choose {limit} different tokens for each head")
            held, scores = np.take_along_axis(held, chosen, 1), np.take_along_axis(scores, chosen, 1)
        self._kept[layer], self.scores[layer] = held, scores

    def _move_in(self, arrivals: Slots) -> None:
        """The chunk's survivors take the pages of the tokens that were dropped."""
        size = len(self._pages)
        used = np.zeros(size + len(arrivals), bool)
        for kept in self._kept:
            used[kept] = True
        movers = np.flatnonzero(used[size:])
        holes = np.flatnonzero(~used[:size])[: len(movers)]
        self._hot.move(arrivals[movers], self._pages[holes])
        renumbered = np.arange(len(used))
        renumbered[size + movers] = holes
        self._kept = [renumbered[kept] for kept in self._kept]

    def payloads(self) -> Iterator[bytes]:
        """The scores, then each layer."""
        yield np.concatenate([scores.reshape(-1) for scores in self.scores]).astype("<f4").tobytes()
        for table in self.tables:
            yield b"".join(self._hot.copy_out(group, CODECS[self._work.space.codec]) for group in _groups(table))

    def fill(self, index: int, payload: memoryview) -> None:
        """From the payload at this index of `payloads`."""
        if not index:
            flat = np.split(np.frombuffer(payload, "<f4"), np.cumsum([kept.size for kept in self._kept])[:-1])
            self.scores = [scores.reshape(kept.shape).copy() for scores, kept in zip(flat, self._kept, strict=True)]
            return
        bits = CODECS[self._work.space.codec]
        for group in _groups(self._pages[self._kept[index - 1]]):
            size = self._hot.payload_bytes(group, bits)
            self._hot.copy_in(group, payload[:size], bits)
            payload = payload[size:]


@contextmanager
def borrowed_slots(work: Workspace, count: int) -> Iterator[Slots]:
    slots = work.allocate(count)
    try:
        yield slots
    finally:
        work.lease.free(slots)


def layer_limits(shares: Scores | None, layers: int, cache_tokens: int, most_tokens: int) -> list[int]:
    """Whole numbers in these proportions, none above `most_tokens`, whose mean is `cache_tokens`."""
    weights = np.ones(layers) if shares is None else np.maximum(shares, 1e-9).astype(np.float64)
    total, capped = layers * cache_tokens, np.zeros(layers, bool)
    exact = weights / weights.sum() * total
    while (over := exact > most_tokens + 1e-6).any():
        capped |= over
        exact = np.where(capped, most_tokens, weights / weights[~capped].sum() * (total - most_tokens * capped.sum()))
    limits = np.floor(exact + 1e-6).astype(int)
    limits[np.argsort(limits - exact, kind="stable")[: total - limits.sum()]] += 1
    return [int(limit) for limit in limits]


def _groups(table: Table) -> list[Table]:
    return [table[:, at : at + BLOCK_TOKENS] for at in range(0, table.shape[1], BLOCK_TOKENS)]
