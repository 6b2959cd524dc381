"""A part is one span at one place in a working set, with the key and the slots that its KV has there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from evoke_dist.blocks.keys import BlockKey
from evoke_dist.blocks.summary import SCRATCH, Summary, count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.engine.scheduler.page_pool import PageIds, Slots
from evoke_dist.engine.session.transcript import Transcript


class Origin(Enum):
    """Which KV a part needs. The same tokens have different KV after different text."""

    STORED = auto()  # the span's latest KV, whatever came before it when it was computed
    IN_PLACE = auto()  # KV computed after exactly the parts before it; reused if it exists, and saved if not
    FRESH = auto()  # the same, but always computed now, and not saved unless the caller saves it


@dataclass(eq=False, slots=True)
class Part:
    span: Summary
    origin: Origin
    key: BlockKey | None = None
    slots: Slots | None = None  # once it is hot
    mass: float = 0.0  # the attention that it has received
    tables: Sequence[PageIds] | None = None  # set for a token policy's cache, whose span gives only its size


def parts(spans: Iterable[Summary], origin: Origin) -> list[Part]:
    return [Part(span, origin) for span in spans]


def tokens_in(*groups: Iterable[Part]) -> int:
    return sum(len(part.span.tokens) for group in groups for part in group)


def protected_parts(protected: Sequence[Message]) -> list[Part]:
    """The system message, then the pinned ones."""
    system, *pinned = protected
    return parts(system.spans, Origin.IN_PLACE) + parts((s for each in pinned for s in each.spans), Origin.STORED)


def in_order(transcript: Transcript, without: Message | None = None) -> list[Part]:
    """The whole session."""
    system, *others = transcript.in_order(without)
    origin = Origin.IN_PLACE if transcript.keeps_exact() else Origin.STORED
    return with_sink(parts(system.spans, Origin.IN_PLACE) + parts((s for each in others for s in each.spans), origin))


def with_sink(placed: list[Part]) -> list[Part]:
    """Makes sure that the first part is computed at position 0, because the model uses it as its attention sink."""
    if placed and placed[0].origin is Origin.STORED:
        first = placed[0].span
        placed[0].span = Summary(SCRATCH, first.tokens, framing=True, message=first.message)
        placed[0].origin = Origin.IN_PLACE
    return placed


def chunks(whole: Iterable[Part], max_tokens: int) -> Iterator[list[Part]]:
    chunk: list[Part] = []
    for part in whole:
        if chunk and tokens_in(chunk, [part]) > max_tokens:
            yield chunk
            chunk = []
        chunk.append(part)
    if chunk:
        yield chunk


def attention_shares(placed: Sequence[Part]) -> Mapping[Summary, float]:
    """Each block's share of the attention that went to text. 1 is an even share for the block's length."""
    masses: dict[Summary, float] = {}
    for part in placed:
        if not part.span.framing:
            masses[part.span] = masses.get(part.span, 0.0) + part.mass
    total, tokens = sum(masses.values()), count_tokens(masses)
    return {span: mass / total * tokens / len(span) for span, mass in masses.items()} if total else {}
