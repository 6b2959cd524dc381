"""Reads a document segment by segment. It computes only what the store lacks, and lets idle engines help."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from evoke_client.api.results import Tier
from evoke_dist.blocks.keys import BlockKey, KeySpace
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.context.messages import PREAMBLE, Message
from evoke_dist.engine.generate.layout import unkeyed
from evoke_dist.engine.ingest.progress import ReadProgress
from evoke_dist.engine.ingest.revision import read_changes, unchanged_blocks
from evoke_dist.engine.ingest.segments import NARROW_TOKENS, Segment, segments, sinks_for, window_for
from evoke_dist.engine.ingest.sharing import Helper, SharedReading
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, parts
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.scheduler.needs import Lane, Offload, process_text
from evoke_dist.engine.session.embedding import embed_blocks
from evoke_dist.engine.session.message import mark_spans, scratch
from evoke_dist.model.template import ChatTemplate
from evoke_dist.telemetry.machine import return_free_memory


class DocumentReader:
    def __init__(
        self, template: ChatTemplate, embedder_fingerprint: str, helpers: Callable[[], Sequence[Helper]]
    ) -> None:
        self._template = template
        self._preamble = template.preamble(None)
        self._user_opener = template.frame("user", "?").opener
        self._embedder_fingerprint = embedder_fingerprint
        self._helpers = helpers

    async def read(self, kv: KVManager, message: Message, room_tokens: int, old: Message | None = None) -> None:
        """Gives the message's spans their keys and embeddings, and saves their KV. It replaces `old`."""
        progress, space = ReadProgress(message.name, count_tokens(message.blocks)), kv.space
        window = window_for(kv.budget_tokens, room_tokens)
        if message.role == PREAMBLE:  # its parts are shown apart, and clients change some at every turn
            window = min(window, NARROW_TOKENS)
        if window <= NARROW_TOKENS:
            message.wide_blocks = 0
        elif old and (same := await process_text(progress.total_tokens, lambda: unchanged_blocks(kv, old, message))):
            sinks = sinks_for(self._preamble, message.opener, window)
            await read_changes(kv, Segment(window, sinks, [], message.blocks + message.closer), same, progress)
            return await self._prefill(kv, Segment(window, sinks, [], message.title), progress)
        keys = await process_text(
            progress.total_tokens,
            lambda: {
                each: each.assign_keys(space) for each in segments(message, self._preamble, window, bool(kv.hybrid))
            },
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
        if unread:  # so that the first question need not compute them
            await self.read_marks(kv, mark_spans(self._template), message)

    async def read_again(self, kv: KVManager, message: Message, room_tokens: int, wanted_tokens: int) -> int:
        """Gives new KV to a stored message's first segments that are not wide. Returns its new `wide_blocks`."""
        copy = dataclasses.replace(
            message,
            opener=list(map(unkeyed, message.opener)),
            blocks=list(map(unkeyed, message.blocks)),
            closer=[],
        )
        window = window_for(kv.budget_tokens, room_tokens)
        progress = ReadProgress(message.name, count_tokens(message.blocks))
        prefilled_before = kv.stats.prefilled_tokens
        done = 0
        found = await process_text(
            progress.total_tokens, lambda: segments(copy, self._preamble, window, bool(kv.hybrid))
        )
        for segment in found:
            if wanted_tokens <= 0:
                break
            done += len(segment.blocks)
            if done <= message.wide_blocks:
                progress.done_tokens += count_tokens(segment.blocks)
                continue
            await self._prefill(kv, segment, progress)
            wanted_tokens -= count_tokens(segment.blocks)
            for block in segment.blocks:
                assert block.key
                kv.transcript.rekey(kv.transcript.spans[block.id], block.key)
        kv.stats.recomputed_tokens += kv.stats.prefilled_tokens - prefilled_before
        return done

    async def read_marks(self, kv: KVManager, marks: Sequence[Summary], keeper: Message) -> None:
        """Gives keys to the spans that stand for missing text. They are stored as long as a keeper is."""
        window = window_for(0, 0)
        segment = Segment(window, sinks_for(self._preamble, scratch(self._user_opener), window), [], list(marks))
        segment.assign_keys(kv.space)
        keys = [mark.key for mark in marks if mark.key]
        keeper.summary_keys += keys
        if not kv.lease.account.blocks.keys() >= set(keys) and not await kv.store.has_all(keys):
            await self._prefill(kv, segment, ReadProgress(None, 0))

    async def read_segment(self, kv: KVManager, segment: Segment, progress: ReadProgress) -> None:
        await self._prefill(kv, segment, progress)
        await self._embed(kv, [segment] if segment.blocks else [])

    async def _prefill(self, kv: KVManager, segment: Segment, progress: ReadProgress) -> None:
        """It restores the chunks that the store has, such as those before an edit."""
        keys = await process_text(count_tokens(segment.spans), lambda: segment.assign_keys(kv.space))
        stored = await kv.store.has(keys)
        lacking = set(keys) - stored
        has_text = lacking <= {sink.key for sink in segment.sinks}  # any erased session may have taken the sinks along
        if lacking:
            overlap = set(segment.overlap)
            with working_set(kv) as window:
                await window.extend(sinks := parts(segment.sinks, Origin.IN_PLACE))
                await kv.save(sinks)  # they may have been hot, but evicted from the store
                for context, chunk in () if has_text else segment.chunks():
                    staying = {*segment.sinks, *context}
                    window.drop({part for part in window.parts if part.span not in staying})
                    is_stored = not any(span in overlap or span.key in lacking for span in chunk)
                    new = parts(chunk, Origin.STORED if is_stored else Origin.FRESH)
                    await window.extend(new)
                    # After restored chunks, a hybrid's blocks get other keys than those that were planned.
                    await kv.save([part for part in new if part.span not in overlap and part.span.key not in stored])
                    if tokens := count_tokens(span for span in chunk if not span.framing):
                        await progress.advance(tokens)
        if has_text and segment.blocks:
            await progress.advance(count_tokens(segment.blocks))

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
