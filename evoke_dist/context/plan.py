"""What a policy asks of the planner."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from evoke_dist.blocks.summary import Summary


@dataclass(frozen=True)
class Plan:
    """What the question attends to. Recent and recalled text together must fit in `Turn.room_tokens`."""

    recent_tokens: int
    recalled: list[list[Summary]] = field(default_factory=list)  # passages of adjacent blocks, in prompt order
    refreshed: Collection[Summary] = ()  # recalled blocks to prefill again instead of restoring them
    recalls_again: bool = False  # whether more blocks may be recalled while the reply is generated
    sinks: bool = True  # if False, the template's default preamble is dropped; a user's system prompt stays
    passed_over: Mapping[Summary, str] = field(default_factory=dict)  # blocks to leave out, each with its reason
    recent_documents: bool = True  # if False, recent text is only the conversation, without the end of a document
    standing_tokens: int = 0  # for the user's standing statements; weak matches give way to them
    corrections: bool = False  # whether a recalled turn brings the user's next statement, which may correct it
    headers: bool = False  # whether recalled blocks are shown under their headings, table headers and date lines
    work: bool = False  # whether the last exchange, and the files that an agent has just read, are shown whole
    names: bool = False  # whether the files, sections, pages, lines and definitions that the request names are
    ids: bool = False  # whether old turns are chosen for the ids that an agent may have to copy
    replies: bool = True  # whether a user's turn that asks nothing brings the beginning of its reply
    fills: bool = False  # whether the room that is left goes to weaker matches and older turns
    placement: str = "best_last"  # or "best_first", or "time"
