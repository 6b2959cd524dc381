"""Records what a turn recalled and evicted, and why.

A trace has the fields of `Explanation` in inspection.proto, but names the session's blocks by id: see `with_blocks`.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Reply
from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.change import MENTIONS
from evoke_dist.engine.session.message import PREAMBLE, Message

Trace = dict[str, Any]

_EXCERPT_CHARACTERS = 100
_MAX_PASSED_OVER, _MAX_EVICTED = 5, 32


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
    planned: Sequence[Summary],
    focus: Message | None,
    evicted: Mapping[Summary, float | None],
    is_logged: Callable[[Summary], bool],
) -> Trace:
    """The turn's blocks. `planned` are those that were recalled before the reply began."""

    def mention(block: Summary, reason: str, match: Match | None = None, **others: Any) -> dict[str, Any]:
        if match:
            meaning, words = rounded(match.meaning), rounded(match.words)
            others |= {"score": rounded(match.score), "meaning": meaning, "words": words, "terms": match.terms[:4]}
        return {**({"span": block.id} if is_logged(block) else _described(block)), "reason": reason, **others}

    matches = {match.block.id: match for match in (prompt.search.found if prompt.search else ())}
    attended = {part.span.id for part in prompt.parts + prompt.recalled}

    def why(block: Summary) -> str:
        if block not in planned:
            return "the reply mentioned it"
        if block.role == PREAMBLE:
            return "it is among the tools and instructions that suit the question best"
        if block in prompt.reasons:
            return prompt.reasons[block]
        if not prompt.search or (focus and focus.id == block.message):
            return "its source was asked for"
        return "it matches the question" if block.id in matches else "the policy chose it"

    recalled = zip((part.span for part in prompt.recalled if part.key), reply.recalled, strict=True)
    others = (match for id, match in matches.items() if id not in attended)
    return {
        "recalled": [mention(block, why(block), matches.get(block.id), tier=told.tier) for block, told in recalled],
        "passed_over": [
            mention(match.block, prompt.passed_over.get(match.block, "the policy did not choose it"), match)
            for match in itertools.islice(others, _MAX_PASSED_OVER)
        ],
        "evicted": [
            mention(block, "it came first in the policy's order", score=rounded(score or 0.0))
            for block, score in itertools.islice(evicted.items(), _MAX_EVICTED)
        ],
        "evicted_blocks": len(evicted),
    }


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
