"""One hot cache of a token policy. Each layer and KV head keeps tokens of its own choice."""

from collections.abc import Sequence

import numpy as np

from evoke_client.errors import InputError
from evoke_dist.blocks.keys import Tokens
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.kv.hot_pages import HotPages
from evoke_dist.engine.scheduler.needs import Compacted, ForwardPass, Lane, Mass, Offload
from evoke_dist.engine.scheduler.page_pool import PageIds, Slots
from evoke_dist.policies.interface import Scores, TokenPolicy


class CompactCache:
    """The pages of `slots` are numbered from 0, and `_kept[layer]` lists the numbers that hold that layer's tokens."""

    def __init__(self, hot: HotPages, slots: Slots, lengths: Sequence[int], bits: int) -> None:
        self._hot, self._bits, self._heads = hot, bits, len(hot.first_pages) // len(lengths)
        self._pages = hot.of(slots).reshape(-1)
        starts = np.cumsum([0, *lengths]) * self._heads
        self._kept = [
            start + np.arange(self._heads * n).reshape(self._heads, n)
            for start, n in zip(starts, lengths, strict=False)
        ]
        self.scores = [np.zeros(kept.shape, np.float32) for kept in self._kept]

    @property
    def tables(self) -> list[PageIds]:
        return [self._pages[kept] for kept in self._kept]

    async def read(
        self,
        policy: TokenPolicy,
        before: Slots,
        new: Slots,
        chunk: Tokens,
        prompt: Sequence[Tokens],
        limits: Sequence[int],
    ) -> None:
        """Prefills a chunk after the slots `before` and the cache, then keeps the tokens that the policy chooses.

        The scoring prompt comes in pieces, so that it can be longer than the budget has room for. Each piece runs
        directly after the chunk. `new` are scratch slots for the chunk and the longest piece.
        """
        slots, end = np.concatenate((before, new)), len(before) + len(chunk)
        compacted = Compacted(len(before), len(before), self.tables)
        positions = np.arange(len(before), len(slots), dtype=np.int32)
        kind = None if prompt else Mass.SUMS
        output = await ForwardPass(chunk, positions[: len(chunk)], slots[:end], mass=kind, compacted=compacted)
        attention = [mass[:, len(before) :] for mass in output.mass]
        for number, piece in enumerate(prompt):
            own, visible = positions[len(chunk) :][: len(piece)], slots[: end + len(piece)]
            output = await ForwardPass(piece, own, visible, mass=Mass.PEAKS, compacted=compacted)
            peaks = [mass[:, len(before) : -len(piece)] for mass in output.mass]
            attention = list(map(np.maximum, attention, peaks)) if number else peaks
        await Offload(Lane.CPU, lambda: self._evict(policy, new[: len(chunk)], attention, limits))

    def _evict(self, policy: TokenPolicy, chunk: Slots, attention: list[Scores], limits: Sequence[int]) -> None:
        arrivals = self._hot.of(chunk).reshape(-1)
        numbers = len(self._pages) + np.arange(len(arrivals)).reshape(len(limits), self._heads, -1)
        for layer, limit in enumerate(limits):
            self._choose(policy, layer, np.hstack((self._kept[layer], numbers[layer])), attention[layer], limit)
        self._move_in(arrivals)

    def _choose(self, policy: TokenPolicy, layer: int, held: PageIds, attention: Scores, limit: int) -> None:
        earlier = np.pad(self.scores[layer], ((0, 0), (0, held.shape[1] - self.scores[layer].shape[1])))
        scores = policy.score(earlier, attention).astype(np.float32)
        if held.shape[1] > limit:
            chosen = np.sort(policy.keep(scores, limit), axis=1)
            if chosen.shape != (self._heads, limit) or not np.diff(chosen).all():
                raise InputError(f"{type(policy).__name__}.keep must choose {limit} different tokens for each head")
            held, scores = np.take_along_axis(held, chosen, 1), np.take_along_axis(scores, chosen, 1)
        self._kept[layer], self.scores[layer] = held, scores

    def _move_in(self, arrivals: Slots) -> None:
        """Moves the chunk's kept tokens into the pages of the evicted ones."""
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

    def payloads(self) -> list[bytes]:
        """The cache as it is stored: the scores, then each layer's KV."""
        layers = (b"".join(self._hot.copy_out(group, self._bits) for group in _groups(table)) for table in self.tables)
        return [np.concatenate([scores.reshape(-1) for scores in self.scores]).astype("<f4").tobytes(), *layers]

    def load(self, index: int, payload: memoryview) -> None:
        """Loads one item of `payloads`."""
        if not index:
            flat = np.split(np.frombuffer(payload, "<f4"), np.cumsum([kept.size for kept in self._kept])[:-1])
            self.scores = [scores.reshape(kept.shape).copy() for scores, kept in zip(flat, self._kept, strict=True)]
            return
        for group in _groups(self._pages[self._kept[index - 1]]):
            size = self._hot.payload_bytes(group, self._bits)
            self._hot.copy_in(group, payload[:size], self._bits)
            payload = payload[size:]


def layer_limits(shares: Scores | None, layers: int, cache_tokens: int, max_tokens: int) -> list[int]:
    """Each layer's tokens: whole numbers in these proportions, with a mean of `cache_tokens` and a cap."""
    weights = np.ones(layers) if shares is None else np.maximum(shares, 1e-9).astype(np.float64)
    total, capped = layers * cache_tokens, np.zeros(layers, bool)
    exact = weights / weights.sum() * total
    while (over := exact > max_tokens + 1e-6).any():
        capped |= over
        exact = np.where(capped, max_tokens, weights / weights[~capped].sum() * (total - max_tokens * capped.sum()))
    limits = np.floor(exact + 1e-6).astype(int)
    limits[np.argsort(limits - exact, kind="stable")[: total - limits.sum()]] += 1
    return [int(limit) for limit in limits]


def _groups(table: PageIds) -> list[PageIds]:
    return [table[:, at : at + BLOCK_TOKENS] for at in range(0, table.shape[1], BLOCK_TOKENS)]
