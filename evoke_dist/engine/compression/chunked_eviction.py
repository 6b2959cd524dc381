"""Carries a token policy out: folds the history into its caches, chunk by chunk, and brings one back for a question.

The last chunk stays unfolded until more text follows it, so a short turn costs no new copy of a cache.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from evoke_dist.api.results import Progress, Tier
from evoke_dist.blocks.keys import BlockKey, digest
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.compression.compact_cache import Compaction, borrowed_slots, layer_limits
from evoke_dist.engine.compression.layer_sensitivity import key_similarity
from evoke_dist.engine.ingest.reader import embed
from evoke_dist.engine.kv.manager import Origin, Part, Workspace
from evoke_dist.engine.kv.working_set import WorkingSet, chunks, parts, protected_parts, with_sink, working_set
from evoke_dist.engine.session.compressed_history import Cache, Folded, slots_for
from evoke_dist.engine.session.message import Message, joined
from evoke_dist.errors import InputError
from evoke_dist.policies.interface import Episode, TokenPolicy


@contextmanager
def folder(work: Workspace, policy: TokenPolicy, history: Sequence[Message]) -> Iterator["Folder"]:
    """Holds the history's system prompt and pinned text hot, and folds the rest behind them."""
    with working_set(work) as protected:
        protected.extend(with_sink(protected_parts([message for message in history if message.pinned])))
        (opened := Folder(protected, policy, history)).fold()
        yield opened


class Folder:
    def __init__(self, protected: WorkingSet, policy: TokenPolicy, history: Sequence[Message]) -> None:
        self._protected, self._work, self._policy = protected, protected.work, policy
        self.history = [message for message in history if not message.pinned]
        self._room = self._work.lease.budget_tokens - protected.tokens
        self.shape = shape = policy.folding(self._room)
        if shape.cache_tokens < 0 or shape.cache_tokens + shape.chunk_tokens + shape.prompt_tokens > self._room:
            raise InputError(f"{type(policy).__name__}.folding does not fit its room of {self._room} tokens: {shape}")
        setup = self._work.transcript.setup
        recipe = self._work.space.derived("folding", repr((setup and setup.policy, shape)).encode())
        self._nothing = Folded(recipe, -1, [])
        self._made: dict[BlockKey, bytes] = {}  # the store may be too small to give them back

    @property
    def folded(self) -> Folded:
        known = self._work.folded
        return known if known and known.recipe == self._nothing.recipe else self._nothing

    def unfolded(self) -> list[Summary]:
        through = self.folded.through
        later = (message for message in self.history if message.id + len(message.spans) > through)
        return [span for message in later for span in message.spans if span.id > through]

    def fold(self, reuse: bool = True) -> None:
        """Folds all but the last chunk."""
        found = list(chunks(parts(self.unfolded(), Origin.FRESH), self.shape.chunk_tokens))[:-1]
        if not (new := [[part.span for part in chunk] for chunk in found]):
            return
        if not self.shape.cache_tokens:
            self._work.folded = Folded(self.folded.recipe, new[-1][-1].id, [])
            return
        work, earlier, started = self._work, self.folded.caches, time.perf_counter()
        blocks = [block for message in self.history for block in message.blocks]
        embed(work.runtime.runner, blocks)
        episodes = self._policy.episodes(blocks, [cache.centroid for cache in earlier], self.shape.prompt_tokens)
        limits, caches = self._limits(), []
        for number, (episode, old) in enumerate(itertools.zip_longest(episodes, earlier[: len(episodes)])):
            caches.append(cache := self._name(episode, old, new, limits))
            if reuse and work.runtime.backing.has(cache.keys) >= set(cache.keys):
                continue
            if not self._build(cache, old, episode, new, limits, (number, len(episodes))):
                return self._start_over()
        work.folded = Folded(self.folded.recipe, new[-1][-1].id, caches)
        work.meter.prefill_seconds += time.perf_counter() - started

    def nearest_first(self, question: NDArray[np.float32]) -> list[int]:
        caches = self.folded.caches
        return sorted(range(len(caches)), key=lambda at: -float(caches[at].centroid @ question))

    def restore(self, number: int) -> Part:
        """A hot part for this cache."""
        work, cache, started = self._work, self.folded.caches[number], time.perf_counter()
        key, hot = cache.keys[0], work.lease.account.blocks
        if key not in hot:
            slots = work.allocate(len(cache.span))
            if not self._fill(Compaction(work, slots, cache.lengths), cache):
                work.lease.free(slots)
                self._start_over()
                return self.restore(number)
            work.lease.keep(key, cache.span, slots)
            work.meter.restored_tokens += len(slots)
            work.meter.restore_seconds += time.perf_counter() - started
        slots = hot[key].slots
        return Part(cache.span, Origin.STORED, key, slots, tables=Compaction(work, slots, cache.lengths).tables)

    def _start_over(self) -> None:
        """A cache is lost, and can only be had again from the whole history."""
        through, self._work.folded = self.folded.through, None
        self._work.meter.recomputed_tokens += count_tokens(span for span in self.unfolded() if span.id <= through)
        self.fold(reuse=False)

    def _limits(self) -> list[int]:
        work, cache_tokens = self._work, self.shape.cache_tokens
        decoder = work.runtime.runner.model.decoder
        shares = self._policy.layer_shares(lambda: key_similarity(work, self._room))
        most_tokens = decoder.max_positions - (work.lease.budget_tokens - cache_tokens)
        return layer_limits(shares, decoder.shape.layers, cache_tokens, most_tokens)

    def _name(self, episode: Episode, old: Cache | None, new: list[list[Summary]], limits: list[int]) -> Cache:
        inputs = digest(
            self.folded.recipe,
            old.keys[0] if old else b"",
            b"".join(part.key or b"" for part in self._protected.parts),
            repr(limits).encode(),
            *(joined(spans).astype("<i4").tobytes() for spans in (episode.prompt, *new)),
        )
        keys = [self._work.space.derived("cache", inputs, b"%d" % index) for index in range(len(limits) + 1)]
        lengths = np.minimum(np.add(old.lengths if old else 0, sum(map(count_tokens, new))), limits)
        return Cache(keys, lengths.tolist(), episode.centroid)

    def _build(
        self,
        cache: Cache,
        old: Cache | None,
        episode: Episode,
        new: list[list[Summary]],
        limits: list[int],
        place: tuple[int, int],
    ) -> bool:
        """False if the old cache is lost."""
        work, total = self._work, sum(map(count_tokens, new))
        with borrowed_slots(work, max(slots_for(cache.lengths), len(old.span) if old else 0)) as slots:
            compaction = Compaction(work, slots, old.lengths if old else [0] * len(limits))
            if old and not self._fill(compaction, old):
                return False
            done = place[0] * total
            for chunk in new:
                work.call.check()
                compaction.read(self._policy, self._protected.slots, joined(chunk), joined(episode.prompt), limits)
                work.call.emit(Progress("Reading", done := done + count_tokens(chunk), place[1] * total))
            for key, payload in zip(cache.keys, compaction.payloads(), strict=True):
                self._made[key] = payload
                work.runtime.backing.save(key, memoryview(payload))
        work.saved += cache.keys
        return True

    def _fill(self, compaction: Compaction, cache: Cache) -> bool:
        tiers: dict[BlockKey, Tier] = {}

        def deliver(key: BlockKey, tier: Tier, payload: memoryview) -> None:
            compaction.fill(cache.keys.index(key), payload)
            tiers[key] = tier

        for key in self._made.keys() & cache.keys:
            deliver(key, "warm", memoryview(self._made[key]))
        prefetched = self._work.runtime.backing.get([key for key in cache.keys if key not in tiers], deliver)
        self._work.meter.prefetched_tokens += len(cache.span) * len(prefetched) // len(cache.keys)
        return len(tiers) == len(cache.keys)
