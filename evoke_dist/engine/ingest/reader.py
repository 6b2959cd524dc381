"""Reads a document segment by segment, computing only what the store lacks, and with help if there is any."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from evoke_dist.api.results import Progress, Tier
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.executor.runner import Runner
from evoke_dist.engine.ingest.segments import Segment, segments
from evoke_dist.engine.ingest.sharing import Share
from evoke_dist.engine.kv.manager import Origin, Workspace
from evoke_dist.engine.kv.working_set import parts, working_set
from evoke_dist.engine.session.message import Message
from evoke_dist.telemetry.machine import return_free_memory


def read_document(work: Workspace, message: Message, room_tokens: int) -> None:
    """Gives the message's spans their keys and embeddings."""
    runtime, step, total = work.runtime, f"Reading {message.name or 'the text'}", count_tokens(message.blocks)
    keys = {
        segment: segment.name(work.space)
        for segment in segments(message, runtime.runner.model.template.preamble(None), room_tokens)
    }
    wanted = list({key for needed in keys.values() for key in needed})
    work.claimed += [*wanted, *(_summary_key(work, segment) for segment in keys)]
    stored = runtime.backing.has(wanted)
    known = [segment for segment, needed in keys.items() if stored.issuperset(needed)]
    message.summary_keys = _summarise(work, known)
    done = sum(count_tokens(segment.blocks) for segment in known)
    work.call.emit(Progress(step, done, total))
    helpers = [functools.partial(helper, work.space) for helper in runtime.helpers()]
    with contextlib.closing(Share([segment for segment in keys if segment not in known], helpers)) as share:
        for segment in share.pieces(work.call):
            for tokens in read_segment(work, segment):
                work.call.emit(Progress(step, done := done + tokens, total))
            message.summary_keys.append(_summary_key(work, segment))
    message.summary_keys += [sink.key for segment in list(keys)[:1] for sink in segment.sinks if sink.key]
    work.meter.prefilled_tokens += share.helped_tokens


def read_segment(work: Workspace, segment: Segment) -> Iterator[int]:
    """Yields the number of its text's tokens as they are done."""
    keys = segment.name(work.space)
    if work.runtime.backing.has(keys) >= set(keys):
        yield count_tokens(segment.blocks)
    else:
        with working_set(work) as window:
            window.extend(sinks := parts(segment.sinks, Origin.IN_PLACE))
            work.save(sinks)  # they may have been hot, and gone from the store
            for context, chunk in segment.chunks():
                window.drop([part for part in window.parts if part.span not in segment.sinks + context])
                window.extend(new := parts(chunk, Origin.FRESH))
                work.save([part for part in new if part.span not in segment.overlap])
                yield count_tokens(span for span in chunk if not span.framing)
    _summarise(work, [segment])


def embed(runner: Runner, blocks: list[Summary]) -> None:
    blocks = [block for block in blocks if block.embedding is None]
    for block, embedding in zip(blocks, runner.embed([block.text for block in blocks]), strict=True):
        block.embedding = embedding


def _summary_key(work: Workspace, segment: Segment) -> BlockKey:
    return work.space.summaries(work.runtime.runner.embedder.fingerprint, (b.key for b in segment.blocks if b.key))


def _summarise(work: Workspace, read: list[Segment]) -> list[BlockKey]:
    """A segment's embeddings are stored beside its KV, so that whoever reuses one reuses both. Returns their keys."""
    runner, backing = work.runtime.runner, work.runtime.backing
    alike = defaultdict[BlockKey, list[Segment]](list)  # a text can repeat itself
    for segment in read:
        alike[_summary_key(work, segment)].append(segment)

    def adopt(key: BlockKey, _: Tier, payload: memoryview) -> None:
        embeddings = np.frombuffer(bytes(payload), "<f2").reshape(-1, runner.embedder.width)
        for segment in alike[key]:
            for block, embedding in zip(segment.blocks, embeddings, strict=True):
                block.embedding = embedding

    backing.get(list(alike), adopt)
    for key, (segment, *_) in alike.items():
        if any(block.embedding is None for block in segment.blocks):
            embed(runner, segment.blocks)
            backing.save(key, memoryview(np.array([block.embedding for block in segment.blocks], "<f2").tobytes()))
            work.saved.append(key)
            return_free_memory()
    return list(alike)
