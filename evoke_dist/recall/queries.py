"""Builds search queries: finds the question in a very long message, and the subject of a follow-up question."""

import dataclasses
import re
from collections.abc import Sequence

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.recall.terms import terms

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n")
CONTEXT_WEIGHT = 0.7  # the weight of the recent turns' words in a follow-up's query
_CONTEXT_CHARACTERS = 240  # taken from each message
_REFERS_BACK = re.compile(
    r"^\W*(and|but|so|also|then|what about|how about)\b"
    r"|\b(it|its|that|this|they|them|their|he|him|his|she|her|those|these)\b",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?<=\w )[A-Z]\w+")
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")


def is_question(text: str) -> bool:
    return text.rstrip().endswith(_QUESTION_MARKS)


def split_question(text: str) -> tuple[str, str]:
    """Returns the sentences that ask something, and the others. If none asks, the whole text is the question."""
    sentences = _SENTENCE_BREAK.split(text)
    asking, others = ([each for each in sentences if is_question(each) == wanted] for wanted in (True, False))
    return (" ".join(asking), " ".join(others)) if asking else (text, "")


def is_follow_up(question: str) -> bool:
    """Whether the question omits its subject: it has no name, and at most one content word or else a pronoun."""
    count = len(set(terms(question)))
    return not _NAME.search(question) and (count <= 1 or (count <= 5 and bool(_REFERS_BACK.search(question))))


def leans_back(statement: str) -> bool:
    """Whether a statement needs the turn before it, as "No, Friday" and "He has left" do."""
    return len(set(terms(statement))) <= 3 or bool(_REFERS_BACK.search(statement))


def exchanges_needed(question: str, exchanges: Sequence[tuple[str, str]]) -> int:
    """Counts the (question, reply) pairs, newest first, that are needed to know what the question is about."""
    asked = [question, *(split_question(said)[0] for said, _ in exchanges)]
    return next((count for count, said in enumerate(asked) if not is_follow_up(said)), len(exchanges))


def context_of(exchanges: Sequence[tuple[str, str]]) -> str:
    """Joins the question that named the subject with the latest reply, which may have named another subject."""
    return f"{exchanges[-1][0][-_CONTEXT_CHARACTERS:]} {exchanges[0][1][:_CONTEXT_CHARACTERS]}" if exchanges else ""


def queries_at_ends(head: str, tail: str) -> list[str]:
    """Returns the last question in the tail and the first in the head, or else the last and first sentences."""
    ends = [[each.strip() for each in _SENTENCE_BREAK.split(text) if each.strip()] for text in (tail, head)]
    ends[0].reverse()
    asking = [[sentence for sentence in end if is_question(sentence)] for end in ends]
    return [sentences[0] for sentences in (asking if any(asking) else ends) if sentences] or [tail]


def merge_rankings(searches: list[list[Match]]) -> list[Match]:
    """Merges rankings. Each one is scaled so that its best score equals the first ranking's best score."""
    first, *others = searches
    best: dict[Summary, Match] = {match.block: match for match in first}
    for matches in others:
        for match in matches if first and matches[0].score > 0 else ():
            score = match.score / matches[0].score * first[0].score
            if match.block not in best or score > best[match.block].score:
                best[match.block] = dataclasses.replace(match, score=score)
    return sorted(best.values(), key=lambda match: -match.score)
