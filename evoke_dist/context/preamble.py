"""Chooses what is shown of a system prompt and tools that are too long to be protected."""

import itertools
from collections.abc import Sequence

from evoke_dist.blocks.summary import Summary, count_tokens, passages_in, take_fitting
from evoke_dist.context.messages import Message
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.model.preamble import SYSTEM_TITLE

_MARK_TOKENS = 8  # about as many as stand for the rest of a tool


def choose_preamble(
    preamble: Message, ranked: list[Summary], used_tools: Sequence[str], room_tokens: int
) -> list[Summary]:
    """They get half of the room, or up to three quarters for each tool's first line and for the tools in use.

    `used_tools` has the most needed first. A tool's first passage is its name and first line.
    """
    sections: dict[str | None, list[Summary]] = {}
    for block in preamble.blocks:
        sections.setdefault(next(iter(block.place.titles), None), []).append(block)
    template_text = take_fitting(reversed(sections.pop(None, [])), room_tokens // 2)
    system = sections.pop(SYSTEM_TITLE, [])
    half = room_tokens // 2 - count_tokens(template_text)
    system_tokens = count_tokens(system) if count_tokens(system) <= half // 2 else half // 3
    most = half + room_tokens // 4 - min(system_tokens, half // 6)
    matching = [block.place.titles[0] for block in ranked if block.place.titles]
    tools = [sections[name] for name in dict.fromkeys((*matching, *sections)) if name in sections]
    used = [sections[name] for name in dict.fromkeys(used_tools) if name in sections]
    heads = [passages_in(tool)[0] for tool in tools]
    shown = _Shown()
    shown.take(tools[:1], room_tokens // 4)
    shown.take(heads, most // 2)
    for first in used[:1]:
        shown.take([first], most)
    shown.take(heads, most)
    shown.take(used, most)
    for first in (used or tools)[:1]:  # a part of it is better than none
        shown.take_start(first, most)
    shown.take(tools, half - system_tokens)
    left = half + room_tokens // 4 - shown.tokens
    return [
        *template_text,
        *shown.blocks,
        *_system_blocks(system, ranked, max(half - shown.tokens, min(system_tokens, left))),
    ]


class _Shown:
    def __init__(self) -> None:
        self.blocks: dict[Summary, None] = {}
        self.tokens = 0

    def take(self, runs: Sequence[list[Summary]], limit_tokens: int) -> None:
        """Takes each run that still fits whole."""
        for run in runs:
            new = [block for block in run if block not in self.blocks]
            tokens = count_tokens(new) + _MARK_TOKENS * (len(new) == len(run))
            if self.tokens + tokens <= limit_tokens:
                self.blocks |= dict.fromkeys(new)
                self.tokens += tokens

    def take_start(self, run: list[Summary], limit_tokens: int) -> None:
        new = (block for block in run if block not in self.blocks)
        self.take([take_fitting(new, limit_tokens - self.tokens - _MARK_TOKENS)], limit_tokens)


def with_marks(blocks: Sequence[Summary], mark: Summary) -> list[Summary]:
    """Puts the mark wherever text is left out between the blocks, which are in order."""
    spans = list(blocks[:1])
    for before, block in itertools.pairwise(blocks):
        spans += [block] if block.id == before.id + 1 else [mark, block]
    return spans


def _system_blocks(system: list[Summary], ranked: list[Summary], room_tokens: int) -> list[Summary]:
    """Its beginning sets the role, and its end often has the latest facts. The best matches get the rest."""
    if count_tokens(system) <= room_tokens:
        return system
    head = take_fitting(system, max(room_tokens // 3, min(room_tokens, BLOCK_TOKENS)))
    passages = passages_in(system[len(head) :])
    by_block = {block: passage for passage in passages for block in passage}
    wanted = itertools.chain(passages[-1:], (by_block[block] for block in ranked if block in by_block))
    return head + _fitting(list({passage[0]: passage for passage in wanted}.values()), room_tokens - count_tokens(head))


def _fitting(runs: Sequence[list[Summary]], room_tokens: int) -> list[Summary]:
    """Takes each run that still fits whole."""
    taken = list[Summary]()
    for run in runs:
        if count_tokens(run) <= room_tokens:
            taken += run
            room_tokens -= count_tokens(run)
    return taken
