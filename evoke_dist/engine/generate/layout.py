"""Puts a prompt's parts in order: protected text, recent text, recalled passages, and the question."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.parts import Origin, Part, parts, protected_parts
from evoke_dist.engine.session.message import Message, scratch, title_tokens
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate

# Without these around the recalled text, a small model continues the recalled conversation and ignores the question.
_LABELS = ("Context:\n", "\n\nQuestion:\n")
_TOOL_LABELS = ("Context:\n", "\n\nResult:\n")
_CONVERSATION = "the conversation"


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
    standing: list[Part] = field(default_factory=list)  # of `recent`, the user's standing statements
    reasons: Mapping[Summary, str] = field(default_factory=dict)  # why blocks that the policy did not choose are here
    preamble: list[Part] = field(default_factory=list)  # what is shown of a tiered system prompt and tools

    @property
    def recalled(self) -> list[Part]:
        titled = [part for part in self.preamble if part.span.place.titles]
        return [part for run in (titled, self.standing, *self.passages) for part in run if not part.span.framing]


class Layout:
    def __init__(
        self,
        template: ChatTemplate,
        transcript: Transcript,
        asked: Message,
        budget_tokens: int,
        header: Tokens | None = None,
        preamble: Sequence[Summary] = (),
    ) -> None:
        """`header` takes the place of the generation prompt. `preamble` has the chosen blocks of a tiered one."""
        self._template, self._transcript, self.asked, self._preamble = template, transcript, asked, preamble
        self._header = template.generation_prompt if header is None else header
        self._labels = [template.encode(text) for text in (_TOOL_LABELS if asked.role == "tool" else _LABELS)]
        protected_tokens = sum(message.tokens for message in transcript.protected()) + count_tokens(preamble)
        self.room_tokens = budget_tokens - protected_tokens
        self.question_tokens, self.header_tokens = asked.tokens + len(self._header), len(self._header)
        self.label_tokens = sum(map(len, self._labels))

    def header(self) -> list[Part]:
        return _fresh(self._header)

    def prompt(
        self, passages: list[list[Part]], question: list[Summary], recent: Sequence[Part] = (), is_note: bool = False
    ) -> Prompt:
        """`question` is a whole message. The passages go between its opener and its text."""
        lead_in, lead_out = (_fresh(label) if passages else [] for label in self._labels)
        asked, opened = parts(question, Origin.FRESH), len(self.asked.opener)
        header = _fresh(self._template.generation_prompt) if is_note else self.header()
        placed, after_system = protected_parts(self._transcript.protected()), len(self._transcript.system.spans)
        placed[after_system:after_system] = (preamble := parts(self._preamble, Origin.STORED))
        placed += [*recent, *asked[:opened], *lead_in, *(part for passage in passages for part in passage), *lead_out]
        placed += [*asked[opened:], *header]
        recalls_before = lead_out[0] if lead_out else None
        return Prompt(placed, header, list(recent), passages, recalls_before=recalls_before, preamble=preamble)

    def passages(
        self,
        runs: Sequence[Sequence[Summary]],
        refreshed: Collection[Summary] = (),
        labels: Mapping[int, str] | None = None,
        with_headers: bool = True,
    ) -> list[list[Part]]:
        """Puts each run under its source's name and its headers, except those that the run before it is under too.

        `labels` introduce turns of the conversation, by message id.
        """
        laid_out, previous = list[list[Part]](), None
        for run in runs:
            placed = list[Part]()
            for block in run:
                if not previous or block.message != previous.message:
                    placed += self._introduction(block, previous, (labels or {}).get(block.message))
                shown = [part.span.id for part in placed] + ([*previous.place.headers, previous.id] if previous else [])
                headers = [id for id in block.place.headers if with_headers and id not in shown]
                placed += parts(map(self._block, headers), Origin.STORED)
                placed.append(Part(unkeyed(block), Origin.FRESH) if block in refreshed else Part(block, Origin.STORED))
                previous = block
            laid_out.append(placed)
        return laid_out

    def _introduction(self, block: Summary, previous: Summary | None, label: str | None) -> list[Part]:
        message = self._transcript.messages.get(block.message)
        if label:
            return _fresh(self._template.encode(label))
        if message and message.title:
            return parts(message.title, Origin.STORED)
        if block.source or (previous and previous.source):
            return _fresh(title_tokens(self._template, block.source or _CONVERSATION))
        return []

    def _block(self, id: int) -> Summary:
        """A very long question recalls from itself, and is not in the transcript yet."""
        return self._transcript.spans.get(id) or self.asked.blocks[id - self.asked.blocks[0].id]


def unkeyed(span: Summary) -> Summary:
    """A copy of the span, which can be computed in another place while the original keeps its KV."""
    return dataclasses.replace(span, key=None)


def _fresh(tokens: Tokens) -> list[Part]:
    return parts(scratch(tokens), Origin.FRESH)
