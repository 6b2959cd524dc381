"""Makes a prompt's parts from spans: it puts the protected text before them, and the question after them."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import MARK, SCRATCH, Match, Summary, count_tokens
from evoke_dist.context.catalog import Catalog
from evoke_dist.context.layout import passage_spans
from evoke_dist.context.messages import Message
from evoke_dist.context.planner import View
from evoke_dist.context.preamble import with_marks
from evoke_dist.context.request import Marks, Request
from evoke_dist.context.selection import Choice, Purpose
from evoke_dist.engine.generate.search import Search
from evoke_dist.engine.kv.parts import Origin, Part, parts, protected_parts
from evoke_dist.engine.session.message import mark_spans, scratch, title_tokens
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.template import ChatTemplate

# Without these around the passages, a model may take the question for a part of the last one.
_LABELS = ("Context:\n", "\n\nQuestion:\n")


@dataclass
class Prompt:
    parts: list[Part]
    header: list[Part]  # the last parts, which open the assistant's message
    recent: list[Part] = field(default_factory=list)  # a long reply pushes these out, in the policy's eviction order
    expendable: list[list[Part]] = field(default_factory=list)  # and then these, the last first
    recalled: list[Part] = field(default_factory=list)  # in the prompt's order
    search: Search | None = None
    best_matches: list[Summary] = field(default_factory=list)  # the documents' blocks in view, the best first
    recalls_before: Part | None = None  # where passages are inserted during the reply; None if that is turned off
    other_tokens: int = 0  # of text that the reply sees indirectly, through a token policy's cache or through notes
    choices: dict[Summary, Choice] = field(default_factory=dict)  # why each block is here
    passed_over: Mapping[Summary, str] = field(default_factory=dict)  # why the policy left good matches out
    named_share: float = 1.0  # as in Stats
    earlier: list["Prompt"] = field(default_factory=list)  # those whose answers this one combines

    def refresh(self, part: Part) -> None:
        """Has a stored part computed where it stands, for this prompt alone."""
        copy = unkeyed(part.span)
        if part.span in self.choices:
            self.choices[copy] = self.choices[part.span]
        part.span = copy
        part.origin = Origin.FRESH


class Layout:
    def __init__(
        self,
        template: ChatTemplate,
        transcript: Transcript,
        catalog: Catalog,
        asked: Message,
        budget_tokens: int,
        header: Tokens,
        preamble: Sequence[Summary] = (),
    ) -> None:
        """`header` opens the reply. `preamble` has the chosen blocks of a tiered one."""
        self._template = template
        self._transcript = transcript
        self._catalog = catalog
        self._header = header
        self.asked = asked
        text, turns = mark_spans(template)
        self._preamble = with_marks(preamble, text)
        before, after = (scratch(template.encode(label)) for label in _LABELS)
        self.marks = Marks(text, turns, before, after, lambda name: scratch(title_tokens(template, name)))
        protected_tokens = sum(message.tokens for message in transcript.protected()) + count_tokens(self._preamble)
        self.room_tokens = budget_tokens - protected_tokens
        self.header_tokens = len(header)
        self.question_tokens = asked.tokens + len(header)

    def header(self) -> list[Part]:
        return parts(scratch(self._header), Origin.FRESH)

    def labels(self) -> set[bytes]:
        """The tokens of the temporary spans that quote nothing of the session."""
        marks, asked = self.marks, self.asked
        own = marks.text, marks.turns, *marks.before_passages, *marks.after_passages
        return {
            span.tokens.astype("<i4").tobytes() for span in (*own, *asked.opener, *asked.closer, *scratch(self._header))
        }

    def request(self, matches: Sequence[Match] = (), room_tokens: int = 0) -> Request:
        return Request(self._transcript, self._catalog, self.asked, matches, room_tokens, self.marks)

    def passages(self, blocks: list[Summary]) -> list[Part]:
        """The blocks under their sources' names and their headers, with marks where text is left out."""
        return placed(passage_spans(self.request(), [blocks]))

    def labelled(self, passages: list[Part]) -> list[Part]:
        return placed(self.marks.before_passages) + passages + placed(self.marks.after_passages)

    def prompt(self, conversation: list[Part], last: list[Part], header: list[Part] | None = None) -> Prompt:
        """`last` is the whole message that is to be answered."""
        header = self.header() if header is None else header
        system, *pinned = self._transcript.protected()
        protected = protected_parts([system, *pinned])
        preamble = parts(self._preamble, Origin.STORED)
        protected[len(system.spans) : len(system.spans)] = preamble
        titled = [part for part in preamble if part.span.place.titles]
        return Prompt(protected + conversation + last + header, header, recalled=titled)

    def from_view(
        self, view: View, opener: list[Summary], question: list[Summary], refreshed: Collection[Summary]
    ) -> Prompt:
        """`question` is the text of the message that is to be answered, with its closer."""
        conversation = placed(view.layout.conversation)
        inserted = placed(view.layout.passages + view.layout.own)
        prompt = self.prompt(conversation, parts(opener, Origin.FRESH) + inserted + parts(question, Origin.FRESH))
        prompt.choices = {block: choice for choice in view.choices for block in choice.blocks}
        prompt.named_share = view.named_share
        prompt.expendable = _expendable(conversation + inserted, view.choices)
        prompt.recalled += [part for part in conversation if _is_recalled(prompt.choices.get(part.span))]
        prompt.recalled += [part for part in inserted if not part.span.framing]
        if view.layout.passages:
            prompt.recalls_before = inserted[len(view.layout.passages) - len(self.marks.after_passages)]
        for part in prompt.recalled:
            if part.span in refreshed:
                prompt.refresh(part)
        return prompt


def placed(spans: Sequence[Summary]) -> list[Part]:
    """Labels are computed where they stand, and all else is restored."""
    return [Part(span, Origin.FRESH if span.id == SCRATCH else Origin.STORED) for span in spans]


def unkeyed(span: Summary) -> Summary:
    """A copy of the span, which can be computed in another place while the original keeps its KV."""
    return dataclasses.replace(span, key=None)


def _is_recalled(choice: Choice | None) -> bool:
    return choice is not None and choice.purpose in (Purpose.RECALLED, Purpose.FILLER)


def _expendable(shown: list[Part], choices: list[Choice]) -> list[list[Part]]:
    """The parts of each choice. A message's framing and marks belong to the first choice that needed the message."""
    by_block = {block: at for at, choice in enumerate(choices) for block in choice.blocks}
    by_message = dict[int, int]()
    for number, choice in enumerate(choices):
        for id in (*(message.id for message in choice.in_place), *(block.message for block in choice.blocks)):
            by_message.setdefault(id, number)
    groups = defaultdict[int, list[Part]](list)
    at_before: int | None = None
    for part in shown:
        at = by_block.get(part.span, by_message.get(part.span.message))
        if part.span.id == MARK and at is not None and at_before is not None:
            at = max(at, at_before)  # it goes with the block before it, so that marks do not pile up
        at_before = by_block.get(part.span)
        if at is not None and choices[at].purpose is not Purpose.ESSENTIAL:
            groups[at].append(part)
    return [groups[at] for at in sorted(groups)]
