"""Puts a prompt's parts in order: protected text, recent text, recalled passages, and the question."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.parts import Origin, Part, parts, protected_parts
from evoke_dist.engine.session.message import Message, scratch
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate
from evoke_dist.policies.interface import Plan

_MAX_NAME_TOKENS = 24
# Without these around the recalled text, a small model continues the recalled conversation and ignores the question.
_LABELS = ("Context:\n", "\n\nQuestion:\n")
_SOURCE = ("\n\nFrom ", ":\n")


@dataclass
class Prompt:
    parts: list[Part]
    header: list[Part]  # the last parts, which open the assistant's message
    recent: list[Part] = field(default_factory=list)  # earlier text and its framing, which a long reply may push out
    passages: list[list[Part]] = field(default_factory=list)  # recalled text; a long reply pushes out the first first
    search: Search | None = None
    recalls_before: Part | None = None  # where passages are inserted during the reply; None if that is turned off
    other_tokens: int = 0  # of text that the reply sees indirectly, through a token policy's cache or through notes
    answer: Tokens | None = None  # the reply, if it is known without the model
    passed_over: Mapping[Summary, str] = field(default_factory=dict)  # why the policy left good matches out

    @property
    def recalled(self) -> list[Part]:
        return [part for passage in self.passages for part in passage if not part.span.framing]


class Layout:
    def __init__(self, template: ChatTemplate, transcript: Transcript, asked: Message, budget_tokens: int) -> None:
        self._template, self._transcript, self.asked = template, transcript, asked
        self._labels = [template.encode(text) for text in _LABELS]
        self.room_tokens = budget_tokens - sum(message.tokens for message in transcript.protected())
        self.question_tokens = asked.tokens + len(template.generation_prompt)
        self.label_tokens = sum(map(len, self._labels))

    def header(self) -> list[Part]:
        return _fresh(self._template.generation_prompt)

    def prompt(self, passages: list[list[Part]], question: list[Summary], recent: Sequence[Part] = ()) -> Prompt:
        """`question` is a whole message. The passages go between its opener and its text."""
        lead_in, lead_out = (_fresh(label) if passages else [] for label in self._labels)
        asked, opened, header = parts(question, Origin.FRESH), len(self.asked.opener), self.header()
        placed = [*protected_parts(self._transcript.protected()), *recent, *asked[:opened], *lead_in]
        placed += [*(part for passage in passages for part in passage), *lead_out, *asked[opened:], *header]
        return Prompt(placed, header, list(recent), passages, recalls_before=lead_out[0] if lead_out else None)

    def passage(self, blocks: Sequence[Summary], previous: str | None = "", plan: Plan | None = None) -> list[Part]:
        """In a session with several sources, a passage is labelled unless the `previous` one had the same source."""
        name, label = blocks[0].source, list[Part]()
        if name != previous and len(self._transcript.named) > 1:
            before, shown, after = map(self._template.encode, (_SOURCE[0], name or "the conversation", _SOURCE[1]))
            label = _fresh(np.concatenate((before, shown[-_MAX_NAME_TOKENS:], after)))
        return label + [
            Part(unkeyed(block), Origin.FRESH) if plan and block in plan.refreshed else Part(block, Origin.STORED)
            for block in blocks
        ]

    def passages(self, runs: list[list[Summary]], plan: Plan | None = None) -> list[list[Part]]:
        previous = ["", *(run[0].source for run in runs)]
        return [self.passage(run, source, plan) for run, source in zip(runs, previous, strict=False)]


def unkeyed(span: Summary) -> Summary:
    """A copy of the span, which can be computed in another place while the original keeps its KV."""
    return dataclasses.replace(span, key=None)


def _fresh(tokens: Tokens) -> list[Part]:
    return parts(scratch(tokens), Origin.FRESH)
