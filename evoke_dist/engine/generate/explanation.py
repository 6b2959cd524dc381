"""Writes a turn's trace."""

import dataclasses
import itertools
import time
from collections.abc import Sequence

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Reply
from evoke_dist.blocks.summary import Summary
from evoke_dist.engine.generate.prompt import Prompt
from evoke_dist.engine.generate.trace import Trace, excerpt, mention
from evoke_dist.engine.kv.manager import Workspace

_PASSED_OVER, _EVICTED = 5, 32


def explain(
    work: Workspace, question: Question, prompt: Prompt, reply: Reply, planned: Sequence[Summary], search_seconds: float
) -> Trace:
    """`planned` is what was recalled before the reply began."""
    matches = {match.block.id: match for match in (prompt.search.found if prompt.search else ())}
    attended, stats = {part.span.id for part in prompt.parts + prompt.recalled}, reply.stats

    def why(block: Summary) -> str:
        if block not in planned:
            return "the reply spoke of it"
        if not prompt.search or (work.transcript.focus and work.transcript.focus.id == block.message):
            return "its source was asked for"
        return "it matches the question" if block.id in matches else "the policy chose it"

    recalled = zip((part.span for part in prompt.recalled if part.key), reply.recalled, strict=True)
    others = (match for id, match in matches.items() if id not in attended)
    seconds = {
        "waiting": work.admitted - work.call.started,
        "search": search_seconds,
        "restore": stats.restore_seconds,
        "prefill": stats.prefill_seconds,
        "decode": stats.decode_seconds,
    }
    return {
        "request_id": work.call.request_id,
        "time": time.time(),
        "question": excerpt(question.text),
        "answer": excerpt(reply.text),
        "remembered": question.remember,
        "stats": dataclasses.asdict(stats),
        "seconds": seconds | {"other": max(time.perf_counter() - work.call.started - sum(seconds.values()), 0.0)},
        "recalled": [mention(block, why(block), matches.get(block.id), tier=told.tier) for block, told in recalled],
        "passed_over": [
            mention(match.block, prompt.passed_over.get(match.block, "the policy did not choose it"), match)
            for match in itertools.islice(others, _PASSED_OVER)
        ],
        "evicted": [
            mention(block, "it came first in the policy's order", score=worth or 0.0)
            for block, worth in itertools.islice(work.evicted.items(), _EVICTED)
        ],
        "evicted_blocks": len(work.evicted),
    }
