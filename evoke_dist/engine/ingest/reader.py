"""Reads a document segment by segment. It computes only what the store lacks, and lets idle engines help."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from evoke_dist.api.results import Tier
from evoke_dist.blocks.keys import BlockKey, KeySpace, Tokens
from evoke_dist.blocks.summary import count_tokens
from evoke_dist.engine.ingest.progress import ReadProgress
from evoke_dist.engine.ingest.segments import Segment, segments
from evoke_dist.engine.ingest.sharing import Helper, SharedReading
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, parts
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.scheduler.needs import Lane, Offload, process_text
from evoke_dist.engine.session.embedding import embed_blocks
from evoke_dist.engine.session.message import Message
from evoke_dist.telemetry.machine import return_free_memory


class DocumentReader:
    def __init__(self, preamble: Tokens, embedder_fingerprint: str, helpers: Callable[[], Sequence[Helper]]) -> None:
        self._preamble, self._embedder_fingerprint, self._helpers = preamble, embedder_fingerprint, helpers

    async def read(self, kv: KVManager, message: Message, room_tokens: int) -> None:
        """Gives the message's spans their keys and embeddings, and saves their KV."""
        progress, space = ReadProgress(message.name, count_tokens(message.blocks)), kv.space
        keys = await process_text(
            progress.total_tokens,
            lambda: {each: each.assign_keys(space) for each in segments(message, self._preamble, room_tokens)},
        )
        wanted = list({key for needed in keys.values() for key in needed})
        kv.reused += [*wanted, *(self._embeddings_key(space, segment) for segment in keys)]
        stored = await kv.store.has(wanted)
        known = [segment for segment, needed in keys.items() if stored.issuperset(needed)]
        message.summary_keys = await self._embed(kv, known)
        await progress.advance(sum(count_tokens(segment.blocks) for segment in known))
        unread = [segment for segment, needed in keys.items() if not stored.issuperset(needed)]
        with contextlib.closing(SharedReading(space, unread, self._helpers())) as shared:
            while segment := await shared.next():
                await self.read_segment(kv, segment, progress)
                message.summary_keys.append(self._embeddings_key(space, segment))
        if unread and message.title:  # otherwise it is computed when it is first shown
            title = dataclasses.replace(unread[0], overlap=[], spans=message.title)
            await self.read_segment(kv, title, progress)
        message.summary_keys += [sink.key for segment in list(keys)[:1] for sink in segment.sinks if sink.key]
        kv.stats.prefilled_tokens += shared.helped_tokens

    async def read_segment(self, kv: KVManager, segment: Segment, progress: ReadProgress) -> None:
        keys = segment.assign_keys(kv.space)
        lacking = set(keys) - await kv.store.has(keys)
        has_text = lacking <= {sink.key for sink in segment.sinks}  # any erased session may have taken the sinks along
        if lacking:
            with working_set(kv) as window:
                await window.extend(sinks := parts(segment.sinks, Origin.IN_PLACE))
                await kv.save(sinks)  # they may have been hot, but evicted from the store
                chunks = [] if has_text else segment.chunks()
                for context, chunk in chunks:
                    window.drop([part for part in window.parts if part.span not in segment.sinks + context])
                    await window.extend(new := parts(chunk, Origin.FRESH))
                    await kv.save([part for part in new if part.span not in segment.overlap])
                    await progress.advance(count_tokens(span for span in chunk if not span.framing))
        if has_text:
            await progress.advance(count_tokens(segment.blocks))
        await self._embed(kv, [segment] if segment.blocks else [])

    def _embeddings_key(self, space: KeySpace, segment: Segment) -> BlockKey:
        return space.summaries(self._embedder_fingerprint, (block.key for block in segment.blocks if block.key))

    async def _embed(self, kv: KVManager, read: list[Segment]) -> list[BlockKey]:
        """Loads or computes the segments' embeddings, which are stored beside their KV. Returns their keys."""
        by_key = defaultdict[BlockKey, list[Segment]](list)  # a text can repeat a segment
        for segment in read:
            by_key[self._embeddings_key(kv.space, segment)].append(segment)

        def load(key: BlockKey, _: Tier, payload: memoryview) -> None:
            for segment in by_key[key]:
                embeddings = np.frombuffer(bytes(payload), "<f2").reshape(len(segment.blocks), -1)
                for block, embedding in zip(segment.blocks, embeddings, strict=True):
                    block.embedding = embedding

        await kv.store.get(list(by_key), load)
        for key, (segment, *_) in by_key.items():
            if any(block.embedding is None for block in segment.blocks):
                await embed_blocks(segment.blocks)
                await kv.store.put(key, np.array([block.embedding for block in segment.blocks], "<f2").tobytes())
                kv.saved.append(key)
                await Offload(Lane.CPU, return_free_memory, abandonable=True)
        return list(by_key)
