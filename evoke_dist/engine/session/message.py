"""Makes a text a message, by framing it with the chat template and cutting it into spans."""

import dataclasses
import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from evoke_dist.blocks.keys import Tokens
from evoke_dist.blocks.summary import MARK, SCRATCH, Summary, Usage
from evoke_dist.context.messages import PREAMBLE, Message
from evoke_dist.documents import cutting
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.documents.formats import find_outline
from evoke_dist.documents.outline import PAGE_BREAK, Outline
from evoke_dist.documents.places import assign_places
from evoke_dist.model import tools
from evoke_dist.model.preamble import split_preamble
from evoke_dist.model.template import ChatTemplate, TokenizedMessage
from evoke_dist.recall.terms import is_question

_MARKS = ("\n[...]\n", "\n[turns left out]\n")
_MAX_NAME_TOKENS = 24
_PREAMBLE_SEGMENT_BLOCKS = 10  # few, since clients change a line of their system prompt at every turn


class MessageFactory:
    """Builds one request's messages. Their ids are only taken if the messages are logged."""

    def __init__(self, template: ChatTemplate, next_id: int) -> None:
        self._template = template
        self._next_id = next_id

    def system(self, prompt: str | None, tool_list: str | None = None) -> Message:
        message = Message(self._id(), "system", pinned=True, time=int(time.time()))
        message.opener = self._framing(message, tools.preamble(self._template, prompt, tool_list))
        return message

    def divided_system(self, prompt: str | None, tool_list: str | None) -> Message:
        """A system message that is cut as a tiered one is, so that it keeps its KV when it becomes one."""
        start, rest = MessageFactory(self._template, 0).tiered_system(prompt, tool_list)
        message = Message(self._id(), "system", pinned=True, time=int(time.time()))
        message.opener = [message.span(self._id(), span.tokens) for span in (*start.opener, *rest.blocks)]
        return message

    def tiered_system(self, prompt: str | None, tool_list: str | None) -> list[Message]:
        """A system message of only the first few tokens, and a message of the rest, whose blocks can be recalled."""
        framed, outline = split_preamble(self._template, prompt, tool_list)
        system = Message(self._id(), "system", pinned=True)
        system.opener = self._framing(system, framed.opener)
        rest, starts = self.message(PREAMBLE, framed.text, framed=framed, outline=outline), [0]
        for at, (before, block) in enumerate(pairwise(rest.blocks), 1):
            is_far = at - starts[-1] >= _PREAMBLE_SEGMENT_BLOCKS and block.place.passage.start == block.id
            if is_far or (before.place.titles and not block.place.titles):
                starts.append(at)
        rest.segment_starts = starts
        return [system, rest]

    def message(
        self,
        role: str,
        text: str,
        name: str | None = None,
        pinned: bool = False,
        priority: float = 1.0,
        first_blocks: Sequence[Tokens] = (),
        framed: TokenizedMessage | None = None,
        file_name: str | None = None,
        outline: Outline | None = None,
    ) -> Message:
        """Cuts the text in the same places as `first_blocks`, for as long as the tokens are the same.

        The suffix of `file_name`, or else of `name`, gives the text's format. With only a `file_name`, the text is a
        file that was sent as a turn.
        """
        framed = framed or self._template.frame("user" if role == "tool" else role, text)
        message = Message(self._id(), role, name, pinned, priority, time=int(time.time()))
        message.file, message.opener = file_name if name is None else None, self._framing(message, framed.opener)
        if title := name or message.file:
            message.title = self._framing(message, title_tokens(self._template, title))
        trimmed = text[: max(text.find(framed.text), 0)]  # some templates trim a message
        message.outline = _after(trimmed, outline or find_outline(framed.text, file_name or name))
        body, ranges, start = framed.body, [], 0
        for block in first_blocks:
            if not np.array_equal(block, body[start : start + len(block)]):
                break
            ranges.append((start, start := start + len(block)))
        segment_starts = []
        if start < len(body):
            strengths = cutting.break_strengths(framed.text, framed.offsets, message.outline)
            for first, end in pairwise(cutting.segment_cuts(body[start:], strengths[start:])):
                segment_starts.append(len(ranges))
                ranges += cutting.block_ranges(strengths, start + first, start + end)
            if role == "user" and is_question(framed.text):
                ranges = cutting.split_off_question(ranges, strengths)
        places = [0, *(framed.offsets[end - 1, 1] for _, end in ranges[:-1]), len(framed.text)]
        for (first, end), (left, right) in zip(ranges, pairwise(places), strict=False):
            message.blocks.append(message.span(self._id(), body[first:end], framed.text[left:right]))
        message.closer = self._framing(message, framed.closer)
        message.segment_starts = segment_starts
        message.wide_blocks = len(message.blocks)  # unless it is read in a narrow window
        assign_places(message.blocks, message.outline)
        return message

    def copy(self, other: Message) -> Message:
        """Copies a message, to another session or to the end of its own. The copy refers to the same KV."""
        message = dataclasses.replace(other, id=self._id(), opener=[], title=[], blocks=[], closer=[], summary_keys=[])
        for own, spans in (
            (message.opener, other.opener),
            (message.title, other.title),
            (message.blocks, other.blocks),
            (message.closer, other.closer),
        ):
            own += [dataclasses.replace(span, id=self._id(), message=message.id, usage=Usage()) for span in spans]
        assign_places(message.blocks, message.outline)
        return message

    def _framing(self, message: Message, tokens: Tokens) -> list[Summary]:
        return [message.span(self._id(), span.tokens) for span in scratch(tokens)]

    def _id(self) -> int:
        self._next_id += 1
        return self._next_id - 1


def title_tokens(template: ChatTemplate, name: str) -> Tokens:
    """The line that introduces a source. Of a long name it has the end, where a path has the file's own name."""
    shown = template.encode(f" {' '.join(name.split())}")[-_MAX_NAME_TOKENS:]
    return np.concatenate((template.encode("\nFrom"), shown, template.encode(":\n")))


def mark_spans(template: ChatTemplate) -> tuple[Summary, Summary]:
    """What stands where text of a message is left out, and where whole turns are."""
    text, turns = (Summary(MARK, template.encode(mark), framing=True) for mark in _MARKS)
    return text, turns


def _after(trimmed: str, outline: Outline) -> Outline:
    """Counts the lines and pages that were trimmed from the text's start."""
    line, page = outline.first_line, outline.first_page
    return Outline(outline.sections, line and line + trimmed.count("\n"), page and page + trimmed.count(PAGE_BREAK))


def scratch(tokens: Tokens) -> list[Summary]:
    """Cuts tokens into temporary spans, which belong to no message and are never logged."""
    return [
        Summary(SCRATCH, tokens[at : at + BLOCK_TOKENS], framing=True) for at in range(0, len(tokens), BLOCK_TOKENS)
    ]


def joined(spans: Sequence[Summary]) -> Tokens:
    return np.concatenate([np.empty(0, np.int32), *(span.tokens for span in spans)])
