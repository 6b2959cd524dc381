"""The work in progress and the conversation that led to it."""

import re
from collections.abc import Iterator
from itertools import chain, islice, takewhile

from evoke_dist.blocks.summary import count_tokens
from evoke_dist.context.messages import Message
from evoke_dist.context.request import Request
from evoke_dist.context.selection import NEAREST, Selection, essence_of_call

_FILE_NAME = re.compile(r"(?<![\w@.-])[\w-][\w.-]*\.[A-Za-z]\w{0,4}(?![\w(@])|(?<![\w<])\w+/[A-Za-z]\w+")
_LOOK_BACK_TURNS = 200


def current_call(request: Request, selection: Selection) -> None:
    """A tool's result makes no sense without its call."""
    if request.is_step and (call := request.session.call_of(request.asked)) and request.may_show(call):
        selection.take(essence_of_call(call), "it is the call that was just answered")


def task(request: Request, selection: Selection) -> None:
    for message in filter(request.may_show, request.task):
        selection.take_ends(message.blocks, "it is the task")


def long_result(request: Request, selection: Selection) -> None:
    if request.is_long and request.is_step:
        selection.take_ends(request.asked.blocks, "it is the result that is being answered")


def focus(request: Request, selection: Selection) -> None:
    """The whole of a source that the caller recalled, or else its best matches and then its beginning."""
    source, reason = request.focus, "its source was asked for"
    if source and request.may_show(source) and not selection.take(source.blocks, reason, NEAREST):
        matching = [match.block for match in request.matches if match.block.message == source.id]
        selection.take_each([*matching, *source.blocks], reason, NEAREST)


def last_exchange(request: Request, selection: Selection) -> None:
    """The last reply and what it answered, with whatever has arrived since: other results, or attached files."""
    since = list(takewhile(lambda message: message.role != "assistant", _newest_first(request)))
    turns = [message for message in since if message.is_spoken]
    documents = [message for message in since if message.is_document]
    if sum(count_tokens(document.blocks) for document in documents) <= selection.free_tokens:
        for document in documents:
            selection.take(document.blocks, "it has just been added")
    for turn in turns:
        selection.take_ends(turn.blocks, "it has just arrived")
    reply = next((turn for turn in _turns(request) if turn.role == "assistant"), None)
    if reply and selection.take_ends(reply.blocks, "it is the last reply"):
        said = request.session.user_turn_before(reply)
        if said and request.may_show(said) and not said.is_instruction:
            selection.take(said.blocks, "the last reply answered it")


def files_read(request: Request, selection: Selection) -> None:
    """The results of the latest calls that name a file. Of equal calls, only the last counts."""
    seen = set[str]()
    for call in _turns(request):
        if call.role == "assistant" and call.mark and call.text not in seen and _FILE_NAME.search(call.text):
            seen.add(call.text)
            for result in request.session.results_of(call):
                if request.may_show(result):
                    selection.take(result.blocks, "it is a file that was just read")


def instructions(request: Request, selection: Selection) -> None:
    """The system messages that came with the first turn, and then the latest."""
    first = request.session.first_user_turn()
    opening = takewhile(lambda turn: turn.role == "user", request.session.turns_after(first)) if first else ()
    for turn in chain(islice(opening, _LOOK_BACK_TURNS), _turns(request)):
        if turn.is_instruction and request.may_show(turn):
            selection.take_ends(turn.blocks, "it is an instruction")


def standing(request: Request, selection: Selection) -> None:
    """The first turn often sets the task."""
    session = request.session
    for said in filter(None, [session.first_user_turn(), *request.catalog.standing.best()]):
        is_near_miss = any(block in selection.passed_over for block in said.blocks)
        if request.may_show(said) and session.reply_to(said) and not is_near_miss:
            selection.take_each(said.blocks, "it holds for the whole conversation")


def recent_turns(request: Request, selection: Selection, with_results: bool) -> None:
    """Turns from the newest back, until one does not fit. Without their results, calls are cut to their essence."""
    reason = "it is recent"
    for turn in request.session.turns_before(request.asked):
        if not request.may_show(turn) or (turn.role == "tool" and not with_results):
            continue
        blocks = essence_of_call(turn) if turn.mark and not with_results else turn.blocks
        if not selection.take(blocks, reason):
            selection.take_each(reversed(blocks), reason)
            return


def recent_text(request: Request, selection: Selection) -> None:
    """The end of the session as it stands, as truncation would keep it."""
    for message in reversed(request.session.messages.values()):
        if not request.may_show(message):
            continue
        if not selection.take_each(reversed(message.blocks), "it is recent", in_place=True):
            return


def _turns(request: Request) -> Iterator[Message]:
    return filter(request.may_show, islice(request.session.turns_before(request.asked), _LOOK_BACK_TURNS))


def _newest_first(request: Request) -> Iterator[Message]:
    return filter(request.may_show, islice(reversed(request.session.messages.values()), _LOOK_BACK_TURNS))
