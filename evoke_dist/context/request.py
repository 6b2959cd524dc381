"""The planner's input."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from typing import NamedTuple

from evoke_dist.blocks.summary import Match, Summary, by_passage
from evoke_dist.context.catalog import Catalog
from evoke_dist.context.messages import Message, Messages
from evoke_dist.context.references import Named, find_named

_MAX_RUN_TURNS = 8  # of the user, with no reply between them


class Marks(NamedTuple):
    """The spans that the planner may add to the session's own."""

    text: Summary  # stands where text of a message is left out
    turns: Summary  # stands where whole turns are left out
    before_passages: Sequence[Summary]
    after_passages: Sequence[Summary]
    title: Callable[[str], list[Summary]]  # introduces a document that has no title of its own


@dataclass(frozen=True)
class Request:
    session: Messages
    catalog: Catalog
    asked: Message  # the message to be answered, which the session does not hold yet
    matches: Sequence[Match]  # the best first
    room_tokens: int  # what the protected text, `asked` and the reply's header leave of the budget
    marks: Marks
    is_long: bool = False  # whether `asked` is too long to be shown whole, so that its blocks are chosen too
    sources: Collection[int] | None = None  # the ids of the only documents that may be shown
    focus: Message | None = None  # a source that the caller has recalled

    @cached_property
    def task(self) -> list[Message]:
        return task_of(self.session, self.asked)

    @cached_property
    def named(self) -> list[Named]:
        """What the request, or an agent's task, refers to by a name or a number."""
        text = "\n".join(message.text for message in self.task or [self.asked])
        found = find_named(self.catalog, text, self.sources)
        return [each for each in found if self.may_show(each.unit.source)]

    @cached_property
    def passages(self) -> list[list[Match]]:
        return by_passage(self.matches)

    @cached_property
    def ranks(self) -> dict[Summary, int]:
        return {match.block: rank for rank, match in enumerate(self.matches)}

    def rank(self, blocks: Iterable[Summary]) -> int:
        """The place of the best of these blocks among the matches."""
        ranks = self.ranks
        return min((ranks.get(block, len(ranks)) for block in blocks), default=len(ranks))

    @property
    def is_step(self) -> bool:
        """Whether the model is in a run of tool calls."""
        return self.asked.role == "tool"

    def message_of(self, block: Summary) -> Message:
        return self.asked if block.message == self.asked.id else self.session.messages[block.message]

    def block(self, id: int) -> Summary:
        return self.session.spans.get(id) or self.asked.blocks[id - self.asked.blocks[0].id]

    def may_show(self, message: Message) -> bool:
        """Pinned text is in view already."""
        if message.pinned or not (message.is_spoken or message.is_document):
            return False
        return self.sources is None or message.name is None or message.id in self.sources


def task_of(session: Messages, asked: Message) -> list[Message]:
    """What the assistant is working on, if `asked` is a result, a note after one, or an instruction.

    It is every message of the user's last run of them, the shortest first, since clients send notes before and after
    the task. Then comes the last thing that the user has said since, between the steps.
    """
    if asked.role == "user" and not asked.is_instruction and not _follows_result(session, asked):
        return []
    since: list[Message] = []
    turn = session.user_turn_before(asked)
    while turn and (turn.is_instruction or _follows_result(session, turn)):
        if not turn.is_instruction:
            since.append(turn)
        turn = session.user_turn_before(turn)
    if turn is None:
        return since[:1]
    earlier = takewhile(lambda each: each.role == "user", islice(session.turns_before(turn), _MAX_RUN_TURNS))
    run = [each for each in (turn, *earlier) if not each.is_instruction]
    return sorted(run, key=lambda each: len(each.blocks)) + since[:1]


def _follows_result(session: Messages, message: Message) -> bool:
    before = islice(session.turns_before(message), _MAX_RUN_TURNS)
    return next((turn.role == "tool" for turn in before if turn.role != "user"), False)
