"""The recipe for text that would overflow the budget. It owes nothing to the session.

Each segment is read in chunks behind the model's own sinks and a window of the text before the chunk. Its keys
follow from its text, its overlap and the window alone, so any session can reuse it at any position.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from evoke_dist.blocks.keys import NO_CONTEXT, BlockKey, KeySpace, Tokens, behind
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.session.message import Message, joined, scratch

# The recipe. A key hashes the very context that its block was computed behind, so changing these is always safe.
_WINDOWS_TOKENS = (512, 256, 128)  # the largest that fits; few, so that sessions with different budgets share blocks
_FEWEST_SINK_TOKENS = 4


@dataclass(frozen=True, eq=False)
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


def segments(message: Message, preamble: Tokens, room_tokens: int) -> list[Segment]:
    window = next((window for window in _WINDOWS_TOKENS if window <= room_tokens), _WINDOWS_TOKENS[-1])
    if len(preamble) + count_tokens(message.opener) > window // 4:
        preamble = preamble[:_FEWEST_SINK_TOKENS]
    sinks, found = scratch(preamble) + message.opener, []
    for start, end in pairwise([*(message.segment_starts or [0]), len(message.blocks)]):
        overlap = joined(message.blocks[max(0, start - 8) : start])[-window // 4 :]
        closer = message.closer if end == len(message.blocks) else []
        found.append(Segment(window, sinks, scratch(overlap), message.blocks[start:end] + closer))
    return found
