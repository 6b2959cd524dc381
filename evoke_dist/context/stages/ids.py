"""The ids that an agent may have to copy into its next call. No model can guess one that is out of view."""

import heapq
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from evoke_dist.blocks.summary import Summary, count_tokens, text_of
from evoke_dist.context.messages import Message
from evoke_dist.context.request import Request
from evoke_dist.context.selection import Selection

_WORD = re.compile(r"[A-Za-z0-9][\w./-]{3,}[A-Za-z0-9]")
_UNGUESSABLE = re.compile(r"\d|^[A-Z]+$|[a-z]\.[a-z]|/")
_LOOK_BACK_ROOMS = 8
_HALF_LIFE_TURNS = 16
_SPOKEN_WEIGHT = 3.0


def unseen_ids(request: Request, selection: Selection) -> None:
    """Takes the blocks with the most weight of unseen ids for each token."""
    turns = list(_recent_turns(request))
    if not any(turn.mark for turn in turns):
        return
    weights = defaultdict[str, float](float)
    held = defaultdict[tuple[Summary, ...], set[str]](set)
    for age, turn in enumerate(turns):
        weight = 0.5 ** (age / _HALF_LIFE_TURNS) * (1 if turn.role == "tool" else _SPOKEN_WEIGHT)
        own = set[str]()
        for id, blocks in _ids_in(turn):
            held[blocks].add(id)
            own.add(id)
        for id in own:
            weights[id] += weight
    seen = {id for blocks, ids in held.items() if selection.blocks.issuperset(blocks) for id in ids}
    if not request.is_long:
        seen.update(id for id, _ in _ids_in(request.asked))

    def worth(blocks: tuple[Summary, ...]) -> float:
        return sum(weights[id] for id in sorted(held[blocks] - seen)) / (count_tokens(blocks) + 32)

    queue = [(-worth(blocks), -blocks[0].id, len(blocks), blocks) for blocks in held]
    heapq.heapify(queue)
    while queue and queue[0][0] < 0 and selection.free_tokens > 16:
        stale, newest, count, blocks = heapq.heappop(queue)
        if (current := -worth(blocks)) > stale:
            heapq.heappush(queue, (current, newest, count, blocks))
        elif selection.take(blocks, "it has ids that are not in view elsewhere"):
            seen |= held[blocks]
            for block in selection.choices[-1].blocks if selection.choices else ():
                seen |= held.get((block,), set())


def _recent_turns(request: Request) -> Iterator[Message]:
    if request.is_long and request.is_step:
        yield request.asked
    left_tokens = _LOOK_BACK_ROOMS * request.room_tokens
    for turn in request.session.turns_before(request.asked):
        if left_tokens <= 0:
            return
        if request.may_show(turn):
            left_tokens -= turn.tokens
            yield turn


def _ids_in(message: Message) -> Iterator[tuple[str, tuple[Summary, ...]]]:
    """Each id with its block, or with both blocks if a cut goes through it."""
    ends = list(accumulate(len(block.text) for block in message.blocks))
    for word in _WORD.finditer(text_of(message.blocks)):
        if _UNGUESSABLE.search(word[0]):
            yield word[0], tuple(message.blocks[bisect_right(ends, word.start()) : bisect_left(ends, word.end()) + 1])
