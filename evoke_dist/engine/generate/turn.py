"""One question, from its prompt to what the caller is told and what the log is to keep."""

import dataclasses
import time
from collections.abc import Sequence

from evoke_dist.api.requests import Question
from evoke_dist.api.results import Recalled, Reply, Stats
from evoke_dist.blocks.summary import Match, count_tokens
from evoke_dist.engine.generate.explanation import explain
from evoke_dist.engine.generate.map_reduce import Sweep
from evoke_dist.engine.generate.prompt import Composer, Prompt
from evoke_dist.engine.generate.reply import Generation
from evoke_dist.engine.kv.manager import Origin, attention_shares
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.session.log_entry import Change, Scores
from evoke_dist.engine.session.message import Drafter
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.machine import format_count

_LOGGED_MATCHES = 32


def take_turn(
    composer: Composer, question: Question, drafter: Drafter, prompt: Prompt | None = None
) -> tuple[Reply, Change, Sequence[Match]]:
    work, asked, transcript = composer.work, composer.asked, composer.work.transcript
    prompt = prompt or composer.whole(question.max_tokens)
    if prompt is None:
        prompt = Sweep(composer, question).prompt() if question.scope == "all" else composer.bounded()
    matches, change = prompt.search.found if prompt.search else (), Change()
    search_seconds = time.perf_counter() - work.admitted - work.meter.prefill_seconds - work.meter.restore_seconds
    planned = [part.span for part in prompt.recalled]
    with working_set(work) as attended:
        generation = Generation(attended, composer, prompt, question)
        generation.run(work.call.emit)
        meter = dataclasses.replace(work.meter)
        seen = {part.span.id: part.span for part in prompt.parts + prompt.recalled if not part.span.framing}
        recalled = [
            Recalled(
                part.span.source,
                part.span.text,
                "recomputed" if part.origin is Origin.FRESH else work.tiers.get(part.key, "hot"),
            )
            for part in prompt.recalled
            if part.key
        ]
        if question.remember:
            work.save([part for part in prompt.parts if part.origin is Origin.FRESH and part.span in asked.spans])
            change = Change(messages=[asked, generation.as_message(drafter)], scores=_scores(prompt, matches))
    text_tokens = transcript.text_tokens + count_tokens(asked.blocks) * (asked.id not in transcript.messages)
    stats = Stats(
        context_tokens=transcript.tokens + sum(message.tokens for message in change.messages),
        generated_tokens=generation.tokens,
        peak_hot_tokens=work.lease.account.peak_tokens,
        first_token_seconds=generation.first_token_at - work.call.started,
        decode_seconds=generation.last_token_at - generation.first_token_at,
        context_share=min((count_tokens(seen.values()) + prompt.other_tokens) / max(text_tokens, 1), 1.0),
        **dataclasses.asdict(meter),
    )
    reply = Reply(generation.text, stats, recalled, generation.finish_reason)
    change.trace = explain(work, question, prompt, reply, planned, max(search_seconds, 0.0))
    work.runtime.tally.observe("first_token_seconds", stats.first_token_seconds)
    work.runtime.tally.add("work/generated_tokens", stats.generated_tokens)
    journal.tell(
        "turn",
        f"recalled {format_count(len(recalled), 'block')} and evicted {len(work.evicted)}; "
        f"restored {stats.restored_tokens} tokens, prefilled {stats.prefilled_tokens}, "
        f"recomputed {stats.recomputed_tokens}; first token in {stats.first_token_seconds:.3f} s",
    )
    return reply, change, matches


def _scores(prompt: Prompt, matches: Sequence[Match]) -> Scores:
    return Scores(
        attention={span.id: share for span, share in attention_shares(prompt.parts).items()},
        matches={match.block.id: match.score for match in matches[:_LOGGED_MATCHES] if match.score > 0},
        recalled=[part.span.id for part in prompt.recalled],
    )
