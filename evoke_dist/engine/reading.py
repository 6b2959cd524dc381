"""Reads text that would overflow the budget, by a recipe that owes nothing to the session.

Each segment is read in chunks behind the model's own sinks and a window of the text before the chunk. Its keys
follow from its text, its overlap and the window alone, so any session can reuse it at any position.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from evoke_dist.blocks.keys import NO_CONTEXT, BlockKey, KeySpace, behind
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.message import Message, joined, scratch
from evoke_dist.engine.runner import Runner
from evoke_dist.engine.working_set import parts, working_set
from evoke_dist.engine.workspace import Origin, Workspace
from evoke_dist.machine import return_free_memory
from evoke_dist.results import Progress, Tier

# The recipe. A key hashes the very context that its block was computed behind, so changing these is always safe.
_WINDOWS_TOKENS = (512, 256, 128)  # the largest that fits; few, so that sessions with different budgets share blocks
_FEWEST_SINK_TOKENS = 4


@dataclass(frozen=True)
class Segment:
    window_tokens: int
    sinks: list[Summary]
    overlap: list[Summary]
    spans: list[Summary]

    @property
    def blocks(self) -> list[Summary]:
        return [span for span in self.spans if not span.framing]

    def chunks(self) -> Iterator[tuple[list[Summary], list[Summary]]]:
        """Each chunk, after the earlier spans that it is read behind."""
        context, rest = list[Summary](), [*self.overlap, *self.spans]
        while rest:
            chunk = [rest.pop(0)]
            while rest and count_tokens([*chunk, rest[0]]) <= self.window_tokens // 2:
                chunk.append(rest.pop(0))
            while count_tokens(self.sinks + context + chunk) > self.window_tokens:
                context = context[1:]
            yield context, chunk
            context = context + chunk

    def name(self, space: KeySpace) -> list[BlockKey]:
        """Gives every span the key that reading will give it, and returns those that are to be stored."""
        for before, chunk in [([], []), *self.chunks()]:
            context = NO_CONTEXT
            for span in self.sinks + before + chunk:
                if span.key is None or span not in before:
                    span.key = space.block(context, span.tokens)
                context = behind(context, span.key)
        return [span.key for span in self.sinks + self.spans if span.key]


def segments(message: Message, runner: Runner, room_tokens: int) -> list[Segment]:
    window = next((window for window in _WINDOWS_TOKENS if window <= room_tokens), _WINDOWS_TOKENS[-1])
    preamble = runner.model.template.preamble(None)
    if len(preamble) + count_tokens(message.opener) > window // 4:
        preamble = preamble[:_FEWEST_SINK_TOKENS]
    sinks, found = scratch(preamble) + message.opener, []
    for start, end in pairwise([*(message.segment_starts or [0]), len(message.blocks)]):
        overlap = joined(message.blocks[max(0, start - 8) : start])[-window // 4 :]
        closer = message.closer if end == len(message.blocks) else []
        found.append(Segment(window, sinks, scratch(overlap), message.blocks[start:end] + closer))
    return found


def read_document(work: Workspace, message: Message, room_tokens: int) -> None:
    """Gives the message's spans their keys and embeddings, computing only the segments that the store lacks."""
    step, done, total = f"Reading {message.name or 'the text'}", 0, count_tokens(message.blocks)
    for segment in segments(message, work.runtime.runner, room_tokens):
        for tokens in read_segment(work, segment):
            work.call.emit(Progress(step, done := done + tokens, total))


def read_segment(work: Workspace, segment: Segment) -> Iterator[int]:
    """Yields the number of its text's tokens as they are done."""
    keys = segment.name(work.space)
    if work.runtime.backing.has(keys) >= set(keys):
        yield count_tokens(segment.blocks)
    else:
        with working_set(work) as window:
            window.extend(parts(segment.sinks, Origin.IN_PLACE))
            for context, chunk in segment.chunks():
                window.drop([part for part in window.parts if part.span not in segment.sinks + context])
                window.extend(new := parts(chunk, Origin.FRESH))
                work.save([part for part in new if part.span not in segment.overlap])
                yield count_tokens(span for span in chunk if not span.framing)
    _summarise(work, segment.blocks)


def embed(runner: Runner, blocks: list[Summary]) -> None:
    blocks = [block for block in blocks if block.embedding is None]
    for block, embedding in zip(blocks, runner.embed([block.text for block in blocks]), strict=True):
        block.embedding = embedding


def _summarise(work: Workspace, blocks: list[Summary]) -> None:
    """A segment's embeddings are stored beside its KV, so that whoever reuses one reuses both."""
    runner, backing = work.runtime.runner, work.runtime.backing
    key = work.space.summaries(runner.embedder.fingerprint, (block.key for block in blocks if block.key))

    def adopt(_: BlockKey, __: Tier, payload: memoryview) -> None:
        for block, embedding in zip(blocks, np.frombuffer(bytes(payload), "<f2").reshape(len(blocks), -1), strict=True):
            block.embedding = embedding

    backing.get([key], adopt)
    if any(block.embedding is None for block in blocks):
        embed(runner, blocks)
        backing.save(key, memoryview(np.array([block.embedding for block in blocks], "<f2").tobytes()))
        work.saved.append(key)
        return_free_memory()
