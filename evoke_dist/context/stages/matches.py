"""What the search found."""

from collections.abc import Iterator, Sequence
from itertools import chain

from evoke_dist.blocks.summary import Match, Summary, adjacent_runs, count_tokens
from evoke_dist.context.request import Request
from evoke_dist.context.selection import FAR, NEAR, NEAREST, Selection
from evoke_dist.recall.terms import is_question

_MATCHES = "it matches the question"
_CORRECTED_PASSAGES = 3
_FAIR_SCORE = 1.0  # in standard deviations
_LONG_TURN_BLOCKS = 16  # a longer turn is searched as a document is
_MAX_MISSES = 16
_SHORT_TURN_TOKENS = 128


def very_best(request: Request, selection: Selection, passages: Sequence[Sequence[Summary]]) -> None:
    """The best of the policy's passages. A step of an agent asks nothing, so there its work goes first."""
    if not request.is_step:
        given(request, selection, passages, count=1)


def given(
    request: Request, selection: Selection, passages: Sequence[Sequence[Summary]], count: int | None = None
) -> None:
    """The policy's passages keep their order. The best matches among them are the last to give way."""
    runs = [run for passage in passages for run in adjacent_runs(passage)]
    for place, blocks in sorted(enumerate(runs), key=lambda pair: (request.rank(pair[1]), -pair[0]))[:count]:
        reason = _MATCHES if blocks[0] in request.ranks else "the policy chose it"
        nearness = NEAR + (NEAREST - NEAR) * place / len(runs)
        if not selection.take(blocks, reason, nearness):
            selection.take_each(sorted(blocks, key=lambda block: request.rank([block])), reason, nearness)


def corrections(request: Request, selection: Selection) -> None:
    """What the user said next may correct a turn without any of its words, as "No, Friday" does."""
    best = (passage[0].block for passage in request.passages[:_CORRECTED_PASSAGES])
    for turn in (request.message_of(block) for block in best if block in selection.blocks):
        following = request.session.user_turn_after(turn) if turn.is_spoken else None
        if not following or not request.may_show(following) or is_question(following.text):
            continue
        is_near_miss = any(block in selection.passed_over for block in following.blocks)
        if count_tokens(following.blocks) <= _SHORT_TURN_TOKENS and not is_near_miss:
            selection.take(following.blocks, "the user said it next")


def other_matches(request: Request, selection: Selection, only_fair: bool) -> None:
    """A document's passage is likelier to be of use if it is near a good match. Weak turns give way to recent ones."""

    def claim(passage: Sequence[Match]) -> float:
        return passage[0].score if is_turn(passage) else passage[0].score + passage[0].nearby

    def is_turn(passage: Sequence[Match]) -> bool:
        message = request.message_of(passage[0].block)
        return message.is_spoken and message is not request.asked and len(message.blocks) <= _LONG_TURN_BLOCKS

    misses = 0
    for passage in sorted(_allowed(request, selection), key=claim, reverse=True):
        if claim(passage) >= _FAIR_SCORE or not (only_fair or is_turn(passage)):
            misses += not selection.take(_blocks(passage), _MATCHES, FAR)
        if misses > _MAX_MISSES:
            return


def other_text(request: Request, selection: Selection) -> None:
    """Whatever is left of the documents, such as repeated passages, when the room holds nearly everything."""
    messages = reversed(request.session.messages.values())
    documents = (message for message in messages if message.is_document and request.may_show(message))
    avoided = {block.message for block in selection.passed_over}  # the search has not returned all that is like them
    for document in chain([request.asked] if request.is_long else [], documents):
        if document.id not in avoided and not selection.take_each(document.blocks, "there was room for it"):
            return


def _allowed(request: Request, selection: Selection) -> Iterator[list[Match]]:
    return (passage for passage in request.passages if passage[0].block not in selection.passed_over)


def _blocks(passage: Sequence[Match]) -> list[Summary]:
    return [match.block for match in passage]
