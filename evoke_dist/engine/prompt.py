"""Lays out what a question attends to, from the log, the settings and the question: never from what is hot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from evoke_dist.blocks.cutting import BLOCK_TOKENS
from evoke_dist.blocks.summary import SCRATCH, Match, Summary, count_tokens, leading, neighbouring
from evoke_dist.engine.message import Message, joined, scratch
from evoke_dist.engine.reading import read_document
from evoke_dist.engine.transcript import Transcript
from evoke_dist.engine.working_set import parts
from evoke_dist.engine.workspace import Origin, Part, Workspace
from evoke_dist.policies.interface import Turn
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.queries import merged, queries_at_ends

_CANDIDATES = 256
_LONGEST_QUERY_TOKENS = 256
# Around recalled text. Without them a small model carries the recalled conversation on, and ignores the question.
_LABELS = ("Context:\n", "\n\nQuestion:\n")


@dataclass
class Prompt:
    parts: list[Part]
    header: list[Part]  # the last of them, which open the reply
    recent: list[Part]  # earlier text that a long reply may push out, with its framing
    passages: list[list[Part]] = field(default_factory=list)  # the weakest first
    matches: Sequence[Match] = ()

    @property
    def recalled(self) -> list[Part]:
        return [part for passage in self.passages for part in passage if not part.span.framing]


def compose(work: Workspace, index: SummaryIndex, asked: Message, max_tokens: int) -> Prompt:
    transcript, budget = work.transcript, work.lease.budget_tokens
    header = parts(scratch(work.runtime.runner.model.template.generation_prompt), Origin.FRESH)
    room = budget - sum(message.tokens for message in transcript.protected())
    own_tokens = asked.tokens + count_tokens(part.span for part in header)
    spare = budget - transcript.tokens - own_tokens
    if spare >= max_tokens or (spare >= 0 and room - own_tokens >= BLOCK_TOKENS):
        history = parts((span for message in transcript.in_order() for span in message.spans), Origin.IN_PLACE)
        recent = [part for part in history if not transcript.protects(part.span)]
        return Prompt(history + parts(asked.spans, Origin.FRESH) + header, header, recent)
    if own_tokens <= max(room - 2 * BLOCK_TOKENS, room // 2):
        return _recalling(work, index, [asked.text], asked.opener, asked.blocks + asked.closer, header)
    return _oversized(work, index, asked, header, room)


def protected_parts(transcript: Transcript, without: Message | None = None) -> list[Part]:
    system, *pinned = transcript.protected(without)
    return parts(system.spans, Origin.IN_PLACE) + parts(
        (span for message in pinned for span in message.spans), Origin.STORED
    )


def with_sink(placed: list[Part]) -> list[Part]:
    """A model needs its first token to have been computed first. Without a preamble, that takes a fresh opener."""
    if placed and placed[0].origin is Origin.STORED:
        first = placed[0].span
        placed[0].span, placed[0].origin = (
            Summary(SCRATCH, first.tokens, framing=True, message=first.message),
            Origin.IN_PLACE,
        )
    return placed


def _oversized(work: Workspace, index: SummaryIndex, asked: Message, header: list[Part], room: int) -> Prompt:
    """Such a message is a document with a question at its head or its tail, and recalls from its own middle."""
    read_document(work, asked, room)
    template, body = work.runtime.runner.model.template, joined(asked.blocks)
    end_tokens = min(room // 3, _LONGEST_QUERY_TOKENS) // 2
    head, tail = body[:end_tokens], body[-end_tokens:]
    question = scratch(np.concatenate((head, template.encode("\n...\n"), tail, joined(asked.closer))))
    queries = queries_at_ends(template.decode(head.tolist()), template.decode(tail.tolist()))
    ends = np.cumsum([len(block) for block in asked.blocks])
    middle = [
        block
        for block, end in zip(asked.blocks, ends, strict=True)
        if end > end_tokens and end - len(block) < len(body) - end_tokens
    ]
    index.add(middle)
    try:
        return _recalling(work, index, queries, scratch(joined(asked.opener)), question, header)
    finally:
        index.remove(middle)


def _focused(source: Message, search: Callable[[], Sequence[Match]], room: int) -> list[Summary]:
    """As much of a source that was asked for by name as fits: its best matches, then its beginning."""
    ranked = dict.fromkeys([*(match.block for match in search() if match.block.message == source.id), *source.blocks])
    return sorted(leading(ranked, room), key=lambda block: block.id)


def _recalling(
    work: Workspace,
    index: SummaryIndex,
    queries: list[str],
    opener: list[Summary],
    question: list[Summary],
    header: list[Part],
) -> Prompt:
    transcript, runner = work.transcript, work.runtime.runner
    lead_in, lead_out = (parts(scratch(runner.model.template.encode(text)), Origin.FRESH) for text in _LABELS)
    protected = protected_parts(transcript)
    room = work.lease.budget_tokens - count_tokens([*opener, *question, *(part.span for part in protected + header)])
    matches: list[Match] = []

    def search() -> Sequence[Match]:
        if matches:
            return matches
        embedded = zip(queries, runner.embed(queries), strict=True)
        matches[:] = merged([index.search(query, embedding, _CANDIDATES) for query, embedding in embedded])
        return matches

    room -= count_tokens(part.span for part in lead_in + lead_out)
    focused = _focused(transcript.focus, search, room * 3 // 4) if transcript.focus else []
    plan = work.policy.plan(Turn(room - count_tokens(focused), transcript.latest, search))
    recent = parts(transcript.framed(transcript.latest(plan.recent_tokens)), Origin.STORED)
    others = ([block for block in passage if block not in focused] for passage in plan.recalled)
    passages = [parts(passage, Origin.STORED) for passage in (*others, *neighbouring(focused)) if passage]
    recalled = [*lead_in, *(part for passage in passages for part in passage), *lead_out] if passages else []
    for best in passages[-1:]:
        best += lead_in + lead_out  # they go when the last passage does
    placed = [*protected, *recent, *parts(opener, Origin.FRESH), *recalled, *parts(question, Origin.FRESH)]
    return Prompt(with_sink(placed) + header, header, recent, passages, matches)
