"""Chooses what is shown of a system prompt and tools that are too long to be protected."""

import itertools
from collections.abc import Sequence

from evoke_dist.blocks.summary import Summary, count_tokens, passages_in, take_fitting
from evoke_dist.context.messages import Message
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.model.preamble import SYSTEM_TITLE


def choose_preamble(
    preamble: Message, ranked: list[Summary], first_tools: Sequence[str | None], room_tokens: int
) -> list[Summary]:
    """They get half of the room. The first tool may take more, since a part of a tool is of little use.

    `first_tools` go before the best matches. None stands for the very best match.
    """
    sections: dict[str | None, list[Summary]] = {}
    for block in preamble.blocks:
        sections.setdefault(next(iter(block.place.titles), None), []).append(block)
    template_text, system = sections.pop(None, []), sections.pop(SYSTEM_TITLE, [])
    chosen = take_fitting(reversed(template_text), room_tokens // 2)
    free = room_tokens // 2 - count_tokens(chosen)
    system_tokens = size if (size := count_tokens(system)) <= free // 2 else free // 3
    matching = [name for block in ranked if (name := block.place.titles[0]) in sections]
    names = (name or next(iter(matching), None) for name in first_tools)
    tools = [sections[name] for name in dict.fromkeys((*names, *matching, *sections)) if name in sections]
    first = take_fitting(tools[0], room_tokens * 3 // 4 - count_tokens(chosen) - system_tokens) if tools else []
    shown = first + _fitting(tools[1:], free - system_tokens - count_tokens(first))
    return chosen + shown + _system_blocks(system, ranked, max(free - count_tokens(shown), system_tokens))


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
