"""What a request searches for: its own text, and more weakly the turns that give it its subject."""

import re
from itertools import islice

from evoke_dist.context.messages import Message, Messages
from evoke_dist.context.request import task_of
from evoke_dist.recall.index import Query
from evoke_dist.recall.terms import is_question, terms

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n")
_END_CHARACTERS = 2000  # of a longer text, the two ends are searched for
_EXCHANGE_CHARACTERS = 400
_EXCHANGE_WEIGHT = 0.5
_EARLIER_WEIGHT = 0.25
_RESULT_WEIGHT = 0.5
_EARLIER_TURNS = 6
_FULL_TERMS = 3
_LEAST_WEIGHT = 0.1


def request_queries(session: Messages, asked: Message, follow_ups: bool = True) -> list[Query]:
    """A tool's result asks for nothing by itself, so in an agent's step the task comes first."""
    if task := task_of(session, asked):
        wanted = Query(_ends(task[0].text, _END_CHARACTERS), without=[task[0].id])
        return [wanted, Query(_ends(asked.text, _EXCHANGE_CHARACTERS), _RESULT_WEIGHT, [asked.id])]
    own = text_queries(asked.text)
    weight = min(len(terms(own[-1].text)) / _FULL_TERMS + _LEAST_WEIGHT, 1)  # with few words, it leans on the others
    own = [query._replace(weight=weight) for query in own]
    return own + (_earlier_queries(session, asked) if follow_ups else [])


def text_queries(text: str) -> list[Query]:
    """The whole text. The sentences that ask something count twice, so that a pasted log does not drown them."""
    whole = _ends(text, _END_CHARACTERS)
    asking = " ".join(filter(is_question, _SENTENCE_BREAK.split(whole)))
    if asking.strip() in ("", whole.strip()):
        return [Query(whole)]
    return [Query(asking), Query(whole)]


def end_queries(head: str, tail: str) -> list[Query]:
    """For a document with a question at one end: the outermost questions, or else the first and last sentences."""
    ends = [_sentences(tail)[::-1], _sentences(head)]
    asking = [list(filter(is_question, end)) for end in ends]
    return [Query(sentences[0]) for sentences in (asking if any(asking) else ends) if sentences] or [Query(tail)]


def _earlier_queries(session: Messages, asked: Message) -> list[Query]:
    """The last exchange, and what the user said before it."""
    turns = list(islice(session.turns_before(asked), _EARLIER_TURNS))
    groups = (turns[:2], _EXCHANGE_WEIGHT), ([turn for turn in turns[2:] if turn.role == "user"], _EARLIER_WEIGHT)
    ids = [turn.id for turn in turns]
    return [
        Query("\n".join(_ends(turn.text, _EXCHANGE_CHARACTERS) for turn in reversed(group)), weight, ids)
        for group, weight in groups
        if group
    ]


def _sentences(text: str) -> list[str]:
    return [each.strip() for each in _SENTENCE_BREAK.split(text) if each.strip()]


def _ends(text: str, characters: int) -> str:
    return text if len(text) <= 2 * characters else f"{text[:characters]}\n{text[-characters:]}"
