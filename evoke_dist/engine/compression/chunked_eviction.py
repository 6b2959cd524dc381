"""Runs a token policy. "Folding" a chunk means prefilling it after a cache, then evicting tokens from both.

The last chunk stays unfolded until more text follows it, so that a short turn does not store a new copy of a cache.
"""

import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evoke_client.api.requests import CODECS
from evoke_client.api.results import Progress, Tier
from evoke_client.errors import InputError
from evoke_dist.blocks.keys import BlockKey, digest
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.engine.compression.compact_cache import CompactCache, layer_limits
from evoke_dist.engine.compression.layer_sensitivity import key_similarity
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, chunks, parts, protected_parts, tokens_in, with_sink
from evoke_dist.engine.kv.working_set import WorkingSet, working_set
from evoke_dist.engine.scheduler.needs import Emit, Lane, Offload
from evoke_dist.engine.scheduler.page_pool import Slots
from evoke_dist.engine.session.embedding import embed_blocks
from evoke_dist.engine.session.folded_history import Cache, FoldedHistory, slots_for
from evoke_dist.engine.session.message import joined
from evoke_dist.model.loading import Model
from evoke_dist.policies.interface import Episode, TokenPolicy


@dataclass
class Compressor:
    """One request's work on a token policy's caches."""

    kv: KVManager
    model: Model
    policy: TokenPolicy
    folded: FoldedHistory | None  # as far as this request has got; the session logs it

    @asynccontextmanager
    async def folding(self, history: Sequence[Message]) -> AsyncIterator["ChunkedEviction"]:
        """Keeps the history's system message and pinned text hot, and folds the rest after them."""
        with working_set(self.kv) as protected:
            await protected.extend(with_sink(protected_parts([message for message in history if message.pinned])))
            await (eviction := ChunkedEviction(self, protected, history)).fold()
            yield eviction


class ChunkedEviction:
    def __init__(self, state: Compressor, protected: WorkingSet, history: Sequence[Message]) -> None:
        self._state, self._protected = state, protected
        self._kv, self._model, self._policy = state.kv, state.model, state.policy
        self.history = [message for message in history if not message.pinned]
        self._room = room = state.kv.budget_tokens - tokens_in(protected.parts)
        self.shape = shape = state.policy.folding(room)
        if shape.cache_tokens < 0 or shape.cache_tokens + shape.chunk_tokens + shape.prompt_tokens > room:
            raise InputError(f"{type(state.policy).__name__}.folding does not fit its room of {room} tokens: {shape}")
        setup = state.kv.transcript.setup
        self._recipe = state.kv.space.derived("folding", repr((setup and setup.policy, shape)).encode())
        self._built: dict[BlockKey, bytes] = {}  # kept here too, because the store may be too small to keep them

    @property
    def folded(self) -> FoldedHistory:
        known = self._state.folded
        return known if known and known.recipe == self._recipe else FoldedHistory(self._recipe, -1, [])

    def unfolded(self) -> list[Summary]:
        through = self.folded.through
        later = (message for message in self.history if message.id + len(message.spans) > through)
        return [span for message in later for span in message.spans if span.id > through]

    async def fold(self, reuse: bool = True) -> None:
        """Folds all but the last chunk into each episode's cache."""
        found = list(chunks(parts(self.unfolded(), Origin.FRESH), self.shape.chunk_tokens))[:-1]
        if not (new := [[part.span for part in chunk] for chunk in found]):
            return
        if not self.shape.cache_tokens:
            self._state.folded = FoldedHistory(self._recipe, new[-1][-1].id, [])
            return
        earlier, started = self.folded.caches, time.perf_counter()
        await embed_blocks(blocks := [block for message in self.history for block in message.blocks])
        centroids, prompt_tokens = [cache.centroid for cache in earlier], self.shape.prompt_tokens
        episodes = await Offload(Lane.BULK, lambda: self._policy.episodes(blocks, centroids, prompt_tokens))
        limits, caches = await self._limits(), []
        for number, (episode, old) in enumerate(itertools.zip_longest(episodes, earlier[: len(episodes)])):
            caches.append(cache := self._describe(episode, old, new, limits))
            if reuse and await self._kv.store.has_all(cache.keys):
                continue
            if not await self._build(cache, old, episode, new, limits, (number, len(episodes))):
                return await self._start_over()
        self._state.folded = FoldedHistory(self._recipe, new[-1][-1].id, caches)
        self._kv.stats.prefill_seconds += time.perf_counter() - started

    def nearest(self, question: NDArray[np.float32]) -> int:
        """The number of the cache whose centroid is closest to this embedding."""
        return int(np.argmax([cache.centroid @ question for cache in self.folded.caches]))

    async def restore(self, number: int) -> Part:
        """Makes a cache hot, and returns it as a part of a working set."""
        kv, cache, started = self._kv, self.folded.caches[number], time.perf_counter()
        key, lease = cache.keys[0], self._kv.lease
        if key not in lease.account.blocks:
            slots = kv.allocator.allocate(len(cache.span))
            if not await self._load(self._hot_cache(slots, cache.lengths), cache):
                lease.free(slots)
                await self._start_over()
                return await self.restore(number)
            lease.keep(key, cache.span, slots)
            kv.stats.restored_tokens += len(slots)
            kv.stats.restore_seconds += time.perf_counter() - started
        slots = lease.account.blocks[key].slots
        return Part(cache.span, Origin.STORED, key, slots, tables=self._hot_cache(slots, cache.lengths).tables)

    def _hot_cache(self, slots: Slots, lengths: Sequence[int]) -> CompactCache:
        return CompactCache(self._kv.pages, slots, lengths, CODECS[self._kv.space.codec])

    async def _start_over(self) -> None:
        """A lost cache can only be rebuilt from the whole history."""
        through, self._state.folded = self.folded.through, None
        self._kv.stats.recomputed_tokens += count_tokens(span for span in self.unfolded() if span.id <= through)
        await self.fold(reuse=False)

    async def _limits(self) -> list[int]:
        decoder, cache_tokens, shares = self._model.decoder, self.shape.cache_tokens, None
        if type(self._policy).layer_shares is not TokenPolicy.layer_shares:  # the default needs no measurement
            similarity = await key_similarity(self._kv, self._model, self._room)
            shares = self._policy.layer_shares(lambda: similarity)
        max_tokens = decoder.max_positions - (self._kv.budget_tokens - cache_tokens)
        return layer_limits(shares, decoder.cache.layers, cache_tokens, max_tokens)

    def _describe(self, episode: Episode, old: Cache | None, new: list[list[Summary]], limits: list[int]) -> Cache:
        """The keys and lengths that the cache will have after these chunks."""
        inputs = digest(
            self._recipe,
            old.keys[0] if old else b"",
            b"".join(part.key or b"" for part in self._protected.parts),
            repr(limits).encode(),
            *(joined(spans).astype("<i4").tobytes() for spans in (episode.prompt, *new)),
        )
        keys = [self._kv.space.derived("cache", inputs, b"%d" % index) for index in range(len(limits) + 1)]
        lengths = np.minimum(np.add(old.lengths if old else 0, sum(map(count_tokens, new))), limits)
        return Cache(keys, lengths.tolist(), episode.centroid)

    async def _build(
        self,
        cache: Cache,
        old: Cache | None,
        episode: Episode,
        new: list[list[Summary]],
        limits: list[int],
        place: tuple[int, int],
    ) -> bool:
        """Returns False if the old cache is lost. `place` is the episode's number and their count, for progress."""
        kv, total = self._kv, sum(map(count_tokens, new))
        piece_tokens = self._room - self.shape.cache_tokens - self.shape.chunk_tokens
        pieces = chunks(parts(episode.prompt, Origin.FRESH), piece_tokens)
        prompt = [joined([part.span for part in piece]) for piece in pieces]
        with kv.allocator.scratch(max(slots_for(cache.lengths), len(old.span) if old else 0)) as slots:
            hot = self._hot_cache(slots, old.lengths if old else [0] * len(limits))
            if old and not await self._load(hot, old):
                return False
            done = place[0] * total
            for chunk in map(joined, new):
                with kv.allocator.scratch(len(chunk) + max(map(len, prompt), default=0)) as scratch:
                    await hot.read(self._policy, self._protected.slots, scratch, chunk, prompt, limits)
                kv.stats.prefilled_tokens += len(chunk) + count_tokens(episode.prompt)
                await Emit(Progress("Reading", done := done + len(chunk), place[1] * total))
            for key, payload in zip(cache.keys, await Offload(Lane.CPU, hot.payloads), strict=True):
                self._built[key] = payload
                await kv.store.put(key, payload)
        kv.saved += cache.keys
        return True

    async def _load(self, hot: CompactCache, cache: Cache) -> bool:
        """Returns whether all of the cache was found."""
        loaded = set[BlockKey]()

        def deliver(key: BlockKey, _: Tier, payload: memoryview) -> None:
            hot.load(cache.keys.index(key), payload)
            loaded.add(key)

        for key in self._built.keys() & cache.keys:
            deliver(key, "warm", memoryview(self._built[key]))
        prefetched = await self._kv.store.get([key for key in cache.keys if key not in loaded], deliver)
        self._kv.stats.prefetched_tokens += len(cache.span) * len(prefetched) // len(cache.keys)
        return len(loaded) == len(cache.keys)
