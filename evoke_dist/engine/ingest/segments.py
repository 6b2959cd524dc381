"""Splits a long document into segments whose KV does not depend on the session, so that other sessions can reuse it.

A segment is prefilled in chunks. Each chunk attends to the model's own preamble (the attention sinks), to the headers
that it stands under, and to a window of the text before it. The keys therefore depend only on those and on the
segment's text, and not on the document's name.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from evoke_dist.blocks.keys import NO_CONTEXT, BlockKey, KeySpace, Tokens, extend_context
from evoke_dist.blocks.summary import Summary, count_tokens, passages_in, repeats_wording, take_fitting
from evoke_dist.engine.session.message import PREAMBLE, Message, joined, scratch

# A key hashes the context that its block was computed after, so changing these never gives wrong KV.
_WINDOWS_TOKENS = (512, 256, 128)  # the largest that fits is used; few sizes let different budgets share blocks
_MIN_SINK_TOKENS = 4
_MIN_ALONE_TOKENS = 24  # a step that prefills fewer costs about as much as one that prefills this many


@dataclass(frozen=True, eq=False)
class Segment:
    window_tokens: int
    sinks: list[Summary]
    overlap: list[Summary]  # earlier headers and the end of the previous segment, computed again as context
    spans: list[Summary]

    @property
    def blocks(self) -> list[Summary]:
        return [span for span in self.spans if not span.framing]

    def chunks(self) -> Iterator[tuple[list[Summary], list[Summary]]]:
        """Yields the earlier spans that a chunk attends to, and the chunk."""
        context, rest, alone = list[Summary](), [*self.overlap, *self.spans], self._look_alikes()
        while rest:
            chunk = [rest.pop(0)]
            while rest and rest[0] not in alone and count_tokens([*chunk, rest[0]]) <= self.window_tokens // 2:
                chunk.append(rest.pop(0))
            above = {id for span in chunk for id in span.place.headers}
            headers = take_fitting((span for span in context[::-1] if span.id in above), self.window_tokens // 4)
            if chunk[0] in alone:
                context = headers[::-1]
            while count_tokens(self.sinks + context + chunk) > self.window_tokens:
                context.remove(next((span for span in context if span not in headers), context[0]))
            yield context, chunk
            context = context + chunk

    def _look_alikes(self) -> set[Summary]:
        """The first blocks of the sections, functions and records that repeat the wording of the text before them.

        The model reads such text as a copy, and its KV is of little use once the original is out of view.
        """
        found, before = set[Summary](), list(self.overlap)
        for unit in _units(self.blocks):
            before = take_fitting(before[::-1], self.window_tokens)[::-1]
            begins = unit[0].place.is_whole or unit[0].place.is_header
            if begins and count_tokens(before) >= _MIN_ALONE_TOKENS and repeats_wording(unit, before):
                found.add(unit[0])
                before = []
            before += unit
        return found

    def assign_keys(self, space: KeySpace) -> list[BlockKey]:
        """Gives every span the key that prefilling it will produce. Returns the keys that are to be stored."""
        for before, chunk in [([], []), *self.chunks()]:
            context = NO_CONTEXT
            for span in self.sinks + before + chunk:
                if span.key is None or span not in before:
                    span.key = space.block(context, span.tokens)
                context = extend_context(context, span.key)
        return [span.key for span in self.sinks + self.spans if span.key]


def _units(blocks: list[Summary]) -> Iterator[list[Summary]]:
    """Each whole passage, and each run of headers with the running text under it."""
    unit = list[Summary]()
    for passage in passages_in(blocks):
        place, last = passage[0].place, (unit or passage)[-1].place
        if unit and (place.is_whole or last.is_whole or place.is_header > last.is_header):
            yield unit
            unit = []
        unit += passage
    yield from filter(None, [unit])


def segments(message: Message, preamble: Tokens, room_tokens: int) -> list[Segment]:
    window = next((window for window in _WINDOWS_TOKENS if window <= room_tokens), _WINDOWS_TOKENS[-1])
    if len(preamble) + count_tokens(message.opener) > window // 4:
        preamble = preamble[:_MIN_SINK_TOKENS]
    sinks, found = scratch(preamble) + message.opener, []
    for start, end in pairwise([*(message.segment_starts or [0]), len(message.blocks)]):
        overlap = scratch(joined(message.blocks[max(0, start - 8) : start])[-window // 4 :])
        if message.role == PREAMBLE and message.blocks[start].place.is_whole:  # a tool owes nothing to the one before
            overlap = []
        ids = [id for first in message.blocks[start : start + 1] for id in reversed(first.place.headers)]
        above = [message.blocks[id - message.blocks[0].id] for id in ids]
        headers = [dataclasses.replace(each, key=None, framing=True) for each in take_fitting(above, window // 4)]
        closer = message.closer if end == len(message.blocks) else []
        found.append(Segment(window, sinks, headers[::-1] + overlap, message.blocks[start:end] + closer))
    return found
