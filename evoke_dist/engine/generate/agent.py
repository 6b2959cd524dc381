"""What an agent's turn must see, though its prompt is far over the budget: its task, and the tools that matter."""

import itertools
from collections.abc import Sequence

from evoke_dist.blocks.summary import Summary, count_tokens, passages_in, take_fitting
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.embedding import embed
from evoke_dist.engine.session.message import Message
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.preamble import SYSTEM_TITLE
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.queries import merge_rankings

_QUERY_CHARACTERS = 400  # from each end of a long message
_CANDIDATES = 1024


def task_of(transcript: Transcript, asked: Message) -> Message | None:
    """The user's message that the assistant is working on with tools, if `asked` is a result or a note after one."""
    later = asked
    for earlier in transcript.turns_before(asked):
        if later.role == "user" and earlier.role != "tool":
            break
        later = earlier
    return later if later.role == "user" and later is not asked else None


def task_in_view(transcript: Transcript, asked: Message, room_tokens: int) -> list[Summary]:
    """The task's spans, with its framing. Of a long task they are its two ends, in a quarter of the room."""
    if not (task := task_of(transcript, asked)) or task.pinned or room_tokens < 4 * BLOCK_TOKENS:
        return []
    head = take_fitting(task.blocks, max(room_tokens // 8, BLOCK_TOKENS))
    tail = take_fitting(reversed(task.blocks[len(head) :]), room_tokens // 4 - count_tokens(head))
    return transcript.framed(head + tail[::-1])


def agent_queries(transcript: Transcript, asked: Message) -> list[str]:
    """A tool's result asks for nothing by itself, so the task is searched for first."""
    texts = (message.text for message in (task_of(transcript, asked), asked) if message)
    return [
        text if len(text) <= 2 * _QUERY_CHARACTERS else f"{text[:_QUERY_CHARACTERS]}\n{text[-_QUERY_CHARACTERS:]}"
        for text in texts
    ]


async def choose_preamble(
    preamble: Message, index: SummaryIndex, queries: list[str], first_tools: Sequence[str | None], room_tokens: int
) -> list[Summary]:
    """The blocks to show of a tiered system prompt and tools, in their own order.

    `first_tools` go before the best matches. None stands for the very best match.
    """
    embeddings = await embed(queries, is_query=True)

    def choose() -> list[Summary]:
        searches = [index.search(*query, _CANDIDATES) for query in zip(queries, embeddings, strict=True)]
        ranked = [match.block for match in merge_rankings([each for each in searches if each] or [[]])]
        return sorted(_chosen(preamble, ranked, first_tools, room_tokens), key=lambda block: block.id)

    return await Offload(Lane.CPU, choose)


def _chosen(
    preamble: Message, ranked: list[Summary], first_tools: Sequence[str | None], room_tokens: int
) -> list[Summary]:
    """They get half of the room. The first tool may take more, since a part of a tool is of little use."""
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
