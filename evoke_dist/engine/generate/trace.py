"""Records what a turn saw, recalled and evicted, and why. engine/session/traces.py describes the result."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from evoke_client.api.requests import Question
from evoke_client.api.results import Reply
from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.context.messages import PREAMBLE
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.traces import MENTIONS, Trace

_EXCERPT_CHARACTERS = 100
_MAX_SCORED = 32
_MAX_PASSED_OVER = 5
_MAX_EVICTED = 32


def trace_turn(request: RequestInfo, question: Question, reply: Reply, waiting: float, search: float) -> Trace:
    """The turn's texts and times. `waiting` and `search` are in seconds."""
    stats = reply.stats
    seconds = {"waiting": waiting, "search": max(search, 0.0), "restore": stats.restore_seconds}
    seconds |= {"prefill": stats.prefill_seconds, "decode": stats.decode_seconds}
    return {
        "request_id": request.id,
        "time": time.time(),
        "question": _excerpt(question.text),
        "answer": _excerpt(reply.text),
        "remembered": question.remember,
        "stats": dataclasses.asdict(stats),
        "seconds": seconds | {"other": max(time.perf_counter() - request.arrived - sum(seconds.values()), 0.0)},
    }


def trace_blocks(
    prompt: Prompt,
    reply: Reply,
    planned: Collection[Summary],
    evicted: Mapping[Summary, float | None],
    is_logged: Callable[[Summary], bool],
) -> Trace:
    """The turn's blocks. `planned` are those that were recalled before the reply began."""

    def mention(block: Summary, reason: str, match: Match | None = None, **others: Any) -> dict[str, Any]:
        if match:
            meaning, words = rounded(match.meaning), rounded(match.words)
            others |= {"score": rounded(match.score), "meaning": meaning, "words": words, "terms": match.terms[:4]}
        return {**({"span": block.id} if is_logged(block) else _described(block)), "reason": reason, **others}

    found = prompt.search.found if prompt.search else ()
    matches = {match.block.id: match for match in found[:_MAX_SCORED]}
    reasons = {block.id: choice.reason for block, choice in prompt.choices.items()}
    attended = {part.span.id for part in prompt.parts}

    def why(block: Summary) -> str:
        if block not in planned:
            return "the reply mentioned it"
        if block.role == PREAMBLE:
            return "it is among the tools and instructions that suit the question best"
        return reasons.get(block.id, "its source was asked for")

    recalled = zip((part.span for part in prompt.recalled if part.key), reply.recalled, strict=True)
    others = (match for match in found if match.block.id not in attended)
    return {
        "recalled": [mention(block, why(block), matches.get(block.id), tier=told.tier) for block, told in recalled],
        "passed_over": [
            mention(match.block, prompt.passed_over.get(match.block, "the budget had no room left"), match)
            for match in itertools.islice(others, _MAX_PASSED_OVER)
        ],
        "evicted": [
            mention(block, "it came first in the policy's order", score=rounded(score or 0.0))
            for block, score in itertools.islice(evicted.items(), _MAX_EVICTED)
        ],
        "evicted_blocks": len(evicted),
    }


def trace_prompt(prompt: Prompt, labels: Collection[bytes], is_logged: Callable[[Summary], bool]) -> list[Any]:
    """`labels` has the tokens of the temporary spans that quote nothing of the session."""
    pieces = list[Any]()
    next_id = None
    for span in attended_spans(prompt):
        if not is_logged(span):
            tokens = span.tokens.astype("<i4").tobytes()
            pieces.append(tokens if tokens in labels else [tokens])
        elif span.id == next_id:
            pieces[-1][1] += 1
        else:
            pieces.append([span.id, 1])
        next_id = span.id + 1 if is_logged(span) else None
    return pieces


def attended_spans(prompt: Prompt) -> list[Summary]:
    """A token policy's cache is not text, and is left out."""
    return [part.span for each in (*prompt.earlier, prompt) for part in each.parts if part.tables is None]


def with_blocks(trace: Trace, spans: Mapping[int, Summary]) -> Trace:
    """Replaces each block's id by its key, source and text. Blocks that have been removed since are left out."""

    def filled(mentions: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for mention in map(dict, mentions):
            if (id := mention.pop("span", None)) is None or id in spans:
                yield mention if id is None else mention | _described(spans[id])

    return trace | {name: list(filled(trace.get(name, ()))) for name in MENTIONS}


def rounded(number: float) -> float:
    """Keeps 13 significant bits, so that the log's compression removes the other bytes."""
    mantissa, exponent = math.frexp(number)
    return math.ldexp(round(mantissa * 8192), exponent - 13) if math.isfinite(number) else number


def _excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else text[: _EXCERPT_CHARACTERS - 1] + "\u2026"


def _described(block: Summary) -> dict[str, Any]:
    return {"key": (block.key or b"").hex(), "source": block.source or "", "text": _excerpt(block.text)}
