"""Puts the chosen blocks in order: the conversation as it went, then the documents' passages, with the best last."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from evoke_dist.blocks.summary import Summary, adjacent_runs, count_tokens, take_fitting
from evoke_dist.context.messages import Message
from evoke_dist.context.request import Request
from evoke_dist.context.selection import FAR, Selection

_AROUND_TOKENS = 96  # of chosen text on each side of a near passage, which goes to the question with it

Run = list[Summary]


@dataclass(frozen=True)
class Layout:
    """The spans that stand between the protected text and the reply, apart from those of a whole `asked`."""

    conversation: list[Summary]
    passages: list[Summary]  # go between `asked`'s opener and its text, with their labels
    own: list[Summary]  # what is shown of a long tool result that is being answered

    @property
    def tokens(self) -> int:
        return count_tokens(self.conversation) + count_tokens(self.passages) + count_tokens(self.own)


def lay_out(request: Request, selection: Selection, placement: str, with_headers: bool) -> Layout:
    by_message = defaultdict[int, Run](list)
    for block in sorted(selection.blocks, key=lambda block: block.id):
        by_message[block.message].append(block)
    in_place = sorted(selection.in_place - {request.asked}, key=lambda message: message.id)
    conversation = _conversation(request, in_place, by_message)
    own = list[Summary]()
    if request.is_long and request.is_step:
        own = _with_marks(request, request.asked, by_message.pop(request.asked.id, []))
    placed = {message.id for message in in_place}
    documents = [
        [block for block in blocks if block in selection.wanted]
        for id, blocks in by_message.items()
        if id not in placed
    ]
    passages = passage_spans(request, _ordered_runs(selection, documents, placement), with_headers)
    if passages:
        passages = [*request.marks.before_passages, *passages, *request.marks.after_passages]
    return Layout(conversation, passages, own)


def _conversation(request: Request, messages: list[Message], by_message: dict[int, Run]) -> list[Summary]:
    """A mark for missing turns never goes into the assistant's text, where the model might learn to write it."""
    spans = list[Summary]()
    mark_at = 0  # the end of the last text that is not the assistant's
    last_turn: Message | None = None
    for message in [*messages, request.asked]:
        is_after_gap = message.is_spoken and _turn_before(request, message) is not last_turn
        opens_with_mark = is_after_gap and message.role == "user" and message is not request.asked
        if is_after_gap and not opens_with_mark and mark_at:
            spans.insert(mark_at, replace(request.marks.turns, message=spans[mark_at - 1].message))
        if message is request.asked:
            break
        spans += message.opener + message.title
        if opens_with_mark:
            spans.append(replace(request.marks.turns, message=message.id))
        spans += _with_marks(request, message, by_message.get(message.id, []))
        if message.role != "assistant":
            mark_at = len(spans)
        spans += message.closer
        if message.is_spoken:
            last_turn = message
    return spans


def _turn_before(request: Request, message: Message) -> Message | None:
    return next((turn for turn in request.session.turns_before(message) if not turn.pinned), None)


def _with_marks(request: Request, message: Message, chosen: Run) -> list[Summary]:
    if not message.blocks:
        return []
    spans = list[Summary]()
    expected = message.blocks[0].id
    for block in chosen:
        if block.id != expected:
            spans.append(_mark(request, message))
        spans.append(block)
        expected = block.id + 1
    if expected <= message.blocks[-1].id:
        spans.append(_mark(request, message))
    return spans


def _ordered_runs(selection: Selection, documents: list[Run], placement: str) -> list[Run]:
    """Each document's far text stays together and in reading order. The near passages follow, one by one."""
    if placement == "time":
        return documents
    chosen = {block: (choice.nearness, -at) for at, choice in enumerate(selection.choices) for block in choice.blocks}
    runs = list[Run]()
    for blocks in documents:
        near = _near_blocks(blocks, {block for block in blocks if chosen[block][0] > FAR})
        far = [block for block in blocks if block not in near]
        if far:
            runs.append(far)
        runs += adjacent_runs(block for block in blocks if block in near)
    runs.sort(key=lambda run: max(chosen[block] for block in run))
    return runs[::-1] if placement == "best_first" else runs


def _near_blocks(blocks: Run, wanted: set[Summary]) -> set[Summary]:
    """The wanted blocks with the running text around them. A record or a function needs none."""
    near = set[Summary]()
    for run in adjacent_runs(blocks):
        for at, block in enumerate(run):
            if block in wanted:
                near.add(block)
                if not block.place.is_whole:
                    near.update(_same_section(block, run[at + 1 : at + 9]))
                    near.update(_same_section(block, run[max(at - 8, 0) : at][::-1]))
    return near


def _same_section(block: Summary, others: Iterable[Summary]) -> Run:
    return [each for each in take_fitting(others, _AROUND_TOKENS) if each.place.headers == block.place.headers]


def passage_spans(request: Request, runs: Sequence[Run], with_headers: bool = True) -> list[Summary]:
    """Puts each block under its document's name and its headers, unless the text just before it has them.

    A mark goes only between two pieces of one document. A name or a header begins an excerpt clearly enough.
    """
    spans = list[Summary]()
    previous: Summary | None = None
    unbroken = set[int]()  # the ids of what has been shown since the last gap
    for block in (block for run in runs for block in run):
        message = request.message_of(block)
        above = set[int]()
        if previous is None or previous.message != block.message:
            spans += _title(request, message, previous)
            unbroken.clear()
        else:
            above = unbroken.intersection(block.place.headers).union(previous.place.headers)
            if block.id != previous.id + 1:
                spans.append(_mark(request, message))
                unbroken.clear()
        headers = [request.block(id) for id in block.place.headers if with_headers and id not in above]
        spans += (*headers, block)
        unbroken.update(each.id for each in (*headers, block))
        previous = block
    return spans


def _title(request: Request, document: Message, previous: Summary | None) -> list[Summary]:
    if document.title:
        return document.title
    if name := document.name or document.file:
        return request.marks.title(name)
    if document.is_spoken and document is not request.asked:
        return request.marks.title(f"the {document.role}")
    return request.marks.title("another text") if previous else []


def _mark(request: Request, message: Message) -> Summary:
    return replace(request.marks.text, message=message.id)
