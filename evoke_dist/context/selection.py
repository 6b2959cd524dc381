"""The blocks that have been chosen so far, and what they cost with their headers, framing and marks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from evoke_dist.blocks.summary import Summary, count_tokens, take_fitting
from evoke_dist.context.messages import Message
from evoke_dist.context.plan import Plan
from evoke_dist.context.request import Request
from evoke_dist.recall.terms import is_question

FAR, NEAR, NEAREST = 0, 1, 2  # how near to the question a passage of a document goes
_WHOLE_CALL_TOKENS = 256  # of a longer call, such as one that writes a file, the two ends stand for the whole


class Purpose(Enum):
    ESSENTIAL = auto()  # the request makes no sense without it, so it stays however long the reply gets
    RECALLED = auto()  # it was found or named
    RECENT = auto()  # it continues the work or the conversation
    FILLER = auto()  # there was room for it


@dataclass(slots=True)
class Choice:
    """What one `take` added. No earlier choice depends on it, so choices can be undone from the last one back."""

    reason: str
    purpose: Purpose
    nearness: float
    blocks: list[Summary] = field(default_factory=list)
    in_place: list[Message] = field(default_factory=list)  # the messages that it brought into the conversation
    tokens: int = 0


class Selection:
    """Its count of tokens is close to that of the layout, which has the last word."""

    def __init__(self, request: Request, plan: Plan) -> None:
        self._request = request
        self.choices: list[Choice] = []
        self.blocks: set[Summary] = set()
        self.wanted: set[Summary] = set()  # for their own sake, and not only as the headers of others
        self.in_place: set[Message] = {request.asked}
        self._with_replies = plan.replies
        self.passed_over = plan.passed_over  # blocks that are not to fill the room
        self.tokens = 0
        self.limit_tokens = request.room_tokens  # the planner sets these two for each stage
        self.purpose = Purpose.ESSENTIAL
        self._titled: set[Message] = set()  # the documents that have passages

    @property
    def free_tokens(self) -> int:
        return self.limit_tokens - self.tokens

    def take(self, blocks: Sequence[Summary], reason: str, nearness: float = FAR, in_place: bool = False) -> bool:
        """Takes the blocks, which are of one message, with all that they need. Returns False if that does not fit.

        `in_place` keeps a document's blocks where the document was added, as a turn's always are.
        """
        new = [block for block in blocks if block not in self.blocks]
        if not new:
            self.wanted.update(blocks)
            return True
        if count_tokens(new) > self.free_tokens:
            return False
        choice = Choice(reason, self.purpose, nearness)
        message = self._request.message_of(new[0])
        is_first_passage = False
        if in_place or message.is_spoken or self._request.is_step:
            self._add_to_conversation(choice, message, self._with_replies or is_question(new[-1].text))
        elif message not in self._titled:
            is_first_passage = True
            choice.tokens += self._title_tokens(message)
        headers = {id for block in new for id in block.place.headers}
        self._add_blocks(choice, [*map(self._request.block, sorted(headers)), *new])
        if choice.tokens > self.free_tokens:
            self.blocks.difference_update(choice.blocks)
            self.in_place.difference_update(choice.in_place)
            return False
        if is_first_passage:
            self._titled.add(message)
        self.wanted.update(blocks)
        self.choices.append(choice)
        self.tokens += choice.tokens
        return True

    def take_each(self, blocks: Iterable[Summary], reason: str, nearness: float = FAR, in_place: bool = False) -> bool:
        """Takes blocks one at a time, up to the first that does not fit. Returns whether it took them all."""
        return all(self.take([block], reason, nearness, in_place) for block in blocks)

    def take_ends(self, blocks: Sequence[Summary], reason: str) -> bool:
        """Takes the blocks whole, or else as much of their two ends as fits. Returns whether they are whole."""
        return self.take(blocks, reason) or self.take_each(_from_both_ends(blocks), reason)

    def undo(self, tokens: int) -> None:
        """Undoes the last choices, until at least this many tokens are free again."""
        wanted = self.tokens - tokens
        while self.choices and self.tokens > wanted:
            choice = self.choices.pop()
            self.blocks.difference_update(choice.blocks)
            self.in_place.difference_update(choice.in_place)
            self.tokens -= choice.tokens

    def _add_to_conversation(self, choice: Choice, message: Message, with_reply: bool = True) -> None:
        if message in self.in_place:
            return
        marks = self._request.marks
        choice.tokens += count_tokens(message.opener + message.title + message.closer)
        choice.tokens += len(marks.text) if message.blocks else 0
        if message.is_spoken:
            choice.tokens += len(marks.turns) * self._more_turn_gaps(message)
        self.in_place.add(message)
        choice.in_place.append(message)
        for other, blocks in self._companions(message, with_reply):
            if self._request.may_show(other):
                self._add_to_conversation(choice, other)
                self._add_blocks(choice, blocks)

    def _companions(self, message: Message, with_reply: bool) -> Iterator[tuple[Message, Sequence[Summary]]]:
        """What must be in view with a turn for the conversation to be well formed, and the blocks that it needs."""
        session = self._request.session
        if message.role == "tool" and (call := session.call_of(message)):
            yield call, essence_of_call(call)
        elif message.role == "assistant":
            for result in session.results_of(message):
                yield result, ()
            if said := session.user_turn_before(message):
                yield said, said.blocks[-1:]
        elif with_reply and message.is_spoken and (reply := session.reply_to(message)) and not reply.mark:
            yield reply, reply.blocks[:1]

    def _add_blocks(self, choice: Choice, blocks: Iterable[Summary]) -> None:
        mark_tokens = len(self._request.marks.text)
        for block in blocks:
            if block not in self.blocks:
                choice.tokens += len(block) + mark_tokens * self._more_gaps(block)
                choice.blocks.append(block)
                self.blocks.add(block)

    def _more_gaps(self, block: Summary) -> int:
        """A block splits a gap in its message, shortens one, or closes one."""
        blocks = self._request.message_of(block).blocks
        at = block.id - blocks[0].id
        open_before = at > 0 and blocks[at - 1] not in self.blocks
        open_after = at + 1 < len(blocks) and blocks[at + 1] not in self.blocks
        return open_before + open_after - 1

    def _more_turn_gaps(self, turn: Message) -> int:
        session = self._request.session
        neighbours = next(session.turns_before(turn), None), next(session.turns_after(turn), None)
        return sum(each is not None and each not in self.in_place for each in neighbours) - 1

    def _title_tokens(self, document: Message) -> int:
        marks = self._request.marks
        labels = 0 if self._titled else count_tokens([*marks.before_passages, *marks.after_passages])
        return labels + count_tokens(document.title) + len(marks.text)


def essence_of_call(call: Message) -> list[Summary]:
    if count_tokens(call.blocks) <= _WHOLE_CALL_TOKENS:
        return call.blocks
    return take_fitting(_from_both_ends(call.blocks), _WHOLE_CALL_TOKENS // 2)


def _from_both_ends(blocks: Sequence[Summary]) -> Iterator[Summary]:
    """The first, the last, the second, and so on."""
    for at in range(len(blocks)):
        yield blocks[at // 2] if at % 2 == 0 else blocks[-1 - at // 2]
