"""Splits a long document into segments whose KV does not depend on the session, so that other sessions can reuse it.

A segment is prefilled in chunks. Each chunk attends to the model's own preamble (the attention sinks), to the headers
that it stands under, and to a window of the text before it. The keys therefore depend only on those and on the
segment's text, and not on the document's name.

A token's KV shows how much text it was computed after. If most of a long prompt looks like the start of a text, the
model misreads it. So the window is nearly as long as the budget, and a segment begins after a whole window of the text
before it.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from evoke_dist.blocks.keys import NO_CONTEXT, BlockKey, KeySpace, Tokens, extend_context
from evoke_dist.blocks.summary import Summary, count_tokens, passages_in, repeats_wording, take_fitting
from evoke_dist.context.messages import PREAMBLE, Message
from evoke_dist.documents.cutting import segment_cuts
from evoke_dist.engine.session.message import joined, scratch

# A key hashes the context that its block was computed after, so changing these never gives wrong KV.
NARROW_TOKENS = 512  # a window of at most this serves only short prompts
# The least budget for each window. Few sizes let different budgets share blocks.
_WINDOWS_TOKENS = {128: 0, 256: 0, 512: 0, 1280: 1536, 1792: 2048, 2688: 3072}
_WINDOWS_TOKENS |= {3 << power: 8 << power for power in range(11, 20)}  # 6,144 from a budget of 16,384, and so on
_SEGMENT_WINDOWS = 4  # the radius of a wide segment's cuts, so that its overlap costs about an eighth
_MAX_CHUNK_TOKENS = 256  # or an eighth of the window
_MIN_SINK_TOKENS = 4
_MIN_ALONE_TOKENS = 24  # a step that prefills fewer costs about as much as one that prefills this many


@dataclass(frozen=True, eq=False)
class Segment:
    window_tokens: int
    sinks: list[Summary]
    overlap: list[Summary]  # earlier headers and the end of the previous segment, computed again as context
    spans: list[Summary]
    is_unbroken: bool = (
        False  # whether each chunk follows the last one. A recurrent state cannot go back to the headers
    )

    @property
    def blocks(self) -> list[Summary]:
        return [span for span in self.spans if not span.framing]

    def chunks(self) -> Iterator[tuple[list[Summary], list[Summary]]]:
        """Yields the earlier spans that a chunk attends to, and the chunk."""
        context = list[Summary]()
        rest = deque([*self.overlap, *self.spans])
        alone = set() if self.is_unbroken else self._look_alikes()
        chunk_tokens = max(min(self.window_tokens // 2, _MAX_CHUNK_TOKENS), self.window_tokens // 8)
        while rest:
            chunk = [rest.popleft()]
            tokens = len(chunk[0])
            while rest and rest[0] not in alone and tokens + len(rest[0]) <= chunk_tokens:
                tokens += len(rest[0])
                chunk.append(rest.popleft())
            above = {id for span in chunk for id in span.place.headers}
            headers = take_fitting((span for span in context[::-1] if span.id in above), self.window_tokens // 4)
            if chunk[0] in alone:
                context = headers[::-1]
            context = _without_oldest(context, self.window_tokens - count_tokens(self.sinks) - tokens, headers)
            yield context, chunk
            context = context + chunk

    def _look_alikes(self) -> set[Summary]:
        """The first blocks of the sections, functions and records that repeat the wording of the text before them.

        The model reads such text as a copy, and its KV is of little use once the original is out of view.
        """
        found = set[Summary]()
        found_tokens = 0
        before = list(self.overlap)
        for unit in _units(self.blocks):
            before = take_fitting(before[::-1], min(self.window_tokens, NARROW_TOKENS))[::-1]
            begins = unit[0].place.is_whole or unit[0].place.is_header
            if begins and count_tokens(before) >= _MIN_ALONE_TOKENS and repeats_wording(unit, before):
                found.add(unit[0])
                found_tokens += count_tokens(unit)
                before = []
            before += unit
        is_mostly_records = 2 * found_tokens >= count_tokens(self.blocks)  # a few are not worth emptying a wide window
        return found if is_mostly_records or self.window_tokens <= NARROW_TOKENS else set()

    def assign_keys(self, space: KeySpace) -> list[BlockKey]:
        """Gives every span the key that prefilling it will produce. Returns the keys that are to be stored."""
        for before, chunk in [([], []), *self.chunks()]:
            context = NO_CONTEXT
            known = set(before)
            for span in self.sinks + before + chunk:
                if span.key is None or span not in known:
                    span.key = space.block(context, span.tokens)
                context = extend_context(context, span.key)
        return [span.key for span in self.sinks + self.spans if span.key]


def _without_oldest(spans: list[Summary], room_tokens: int, headers: list[Summary]) -> list[Summary]:
    """The headers are the last to go."""
    excess = count_tokens(spans) - room_tokens
    gone = set[Summary]()
    for span in sorted(spans, key=set(headers).__contains__):
        if excess <= 0:
            break
        gone.add(span)
        excess -= len(span)
    return [span for span in spans if span not in gone]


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


def window_for(budget_tokens: int, room_tokens: int) -> int:
    fitting = (window for window, least in _WINDOWS_TOKENS.items() if window <= room_tokens and least <= budget_tokens)
    return max(fitting, default=min(_WINDOWS_TOKENS))


def sinks_for(preamble: Tokens, opener: list[Summary], window_tokens: int) -> list[Summary]:
    if len(preamble) + count_tokens(opener) > window_tokens // 4:
        preamble = preamble[:_MIN_SINK_TOKENS]
    return scratch(preamble) + opener


def segments(message: Message, preamble: Tokens, window: int, is_unbroken: bool = False) -> list[Segment]:
    sinks = sinks_for(preamble, message.opener, window)
    is_wide = window > NARROW_TOKENS
    starts = _wide_starts(message.blocks, window) if is_wide else message.segment_starts or [0]
    found = []
    for start, end in pairwise([*starts, len(message.blocks)]):
        earlier_blocks, overlap_tokens = (window, window) if is_wide else (8, window // 4)
        overlap = scratch(joined(message.blocks[max(0, start - earlier_blocks) : start])[-overlap_tokens:])
        if message.role == PREAMBLE and message.blocks[start].place.is_whole:  # a tool owes nothing to the one before
            overlap = []
        ids = [id for first in message.blocks[start : start + 1] for id in reversed(first.place.headers)]
        above = [message.blocks[id - message.blocks[0].id] for id in ids]
        headers = [dataclasses.replace(each, key=None, framing=True) for each in take_fitting(above, window // 4)]
        closer = message.closer if end == len(message.blocks) else []
        found.append(Segment(window, sinks, headers[::-1] + overlap, message.blocks[start:end] + closer, is_unbroken))
    return found


def _wide_starts(blocks: list[Summary], window_tokens: int) -> list[int]:
    """Indices into the blocks. They depend only on the text around them."""
    offsets = np.cumsum([0, *map(len, blocks)])
    is_start = np.zeros(offsets[-1] + 1, np.int8)
    is_start[offsets] = 1
    cuts = segment_cuts(joined(blocks), is_start[:-1], _SEGMENT_WINDOWS * window_tokens)
    return list(np.searchsorted(offsets, cuts[:-1]).tolist())
