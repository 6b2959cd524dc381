"""Runs one turn from its prompt. It returns the reply for the caller, and the change for the session's log."""

import dataclasses
import time
from typing import Any

from evoke_client.api.requests import Question
from evoke_client.api.results import Recalled, Reply, Stats, Tier
from evoke_client.units import format_count
from evoke_dist.blocks.summary import Summary, count_tokens
from evoke_dist.context.selection import Purpose
from evoke_dist.engine.generate.layout import Prompt
from evoke_dist.engine.generate.prompt import PromptBuilder
from evoke_dist.engine.generate.reply import ReplyGenerator, ReplyOptions
from evoke_dist.engine.generate.trace import attended_spans, rounded, trace_blocks, trace_prompt, trace_turn
from evoke_dist.engine.kv.manager import KVManager
from evoke_dist.engine.kv.parts import Origin, Part, attention_shares
from evoke_dist.engine.kv.working_set import working_set
from evoke_dist.engine.scheduler.needs import process_text
from evoke_dist.engine.scheduler.request import RequestInfo
from evoke_dist.engine.session.change import Change, Scores
from evoke_dist.engine.session.message import joined
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.model.loading import Model
from evoke_dist.telemetry import journal

_LOGGED_MATCHES = 32


async def run_turn(
    model: Model,
    kv: KVManager,
    builder: PromptBuilder,
    prompt: Prompt,
    question: Question,
    options: ReplyOptions,
    request: RequestInfo,
) -> tuple[Reply, Change]:
    asked, transcript, change = builder.asked, kv.transcript, Change()
    search_seconds = time.perf_counter() - kv.admitted - kv.stats.prefill_seconds - kv.stats.restore_seconds
    planned = {part.span for part in prompt.recalled}
    with working_set(kv) as attended:
        await (generator := ReplyGenerator(model, kv, attended, builder, prompt, question, options)).run()
        costs = dataclasses.asdict(kv.stats)  # taken now, because storing the reply is not part of its cost
        seen = {part.span.id: part.span for part in prompt.parts if not part.span.framing}
        recalled = [_recalled(part, prompt, kv) for part in prompt.recalled if part.key]
        if question.remember:
            own = set(asked.spans)
            await kv.save([part for part in prompt.parts if part.origin is Origin.FRESH and part.span in own])
            change = Change(messages=[asked, await generator.as_message()], scores=_scores(prompt))
    text_tokens = transcript.text_tokens + count_tokens(asked.blocks) * (asked.id not in transcript.messages)
    stats = Stats(
        context_tokens=transcript.tokens + sum(message.tokens for message in change.messages),
        generated_tokens=generator.tokens,
        peak_hot_tokens=kv.lease.account.peak_tokens,
        first_token_seconds=generator.first_token_at - request.arrived,
        decode_seconds=generator.last_token_at - generator.first_token_at,
        context_share=min((count_tokens(seen.values()) + prompt.other_tokens) / max(text_tokens, 1), 1.0),
        named_share=prompt.named_share,
        **costs,
    )
    logprobs, evicted = None if question.logprobs is None else generator.logprobs, kv.allocator.evicted
    ending = generator.finish_reason, generator.stop_string
    reply = Reply(generator.text, stats, recalled, *ending, logprobs, prompt_logprobs=generator.prompt_logprobs)
    change.trace = trace_turn(request, question, reply, kv.admitted - request.arrived, search_seconds)
    new_ids = {span.id for message in change.messages for span in message.spans}

    def is_logged(span: Summary) -> bool:
        return span.id in transcript.spans or span.id in new_ids

    change.trace |= trace_blocks(prompt, reply, planned, evicted, is_logged)
    change.trace["prompt"] = trace_prompt(prompt, builder.layout.labels(), is_logged)
    if question.remember:
        cited = zip((part.span.id for part in prompt.recalled if part.key), recalled, strict=True)
        change.outcome = dataclasses.asdict(dataclasses.replace(reply, recalled=[]))
        change.outcome["recalled"] = [(id, block.tier, block.is_filler) for id, block in cited]
    if question.echo:
        tokens = joined(attended_spans(prompt)).tolist()
        text = await process_text(len(tokens), lambda: model.template.decode_prompt(tokens))
        reply = dataclasses.replace(reply, prompt=text)
    kv.counters.observe("first_token_seconds", stats.first_token_seconds)
    kv.counters.add("work/generated_tokens", stats.generated_tokens)
    journal.log_event(
        "turn",
        f"recalled {format_count(len(recalled), 'block')} and evicted {len(evicted)}; "
        f"restored {stats.restored_tokens} tokens, prefilled {stats.prefilled_tokens}, "
        f"recomputed {stats.recomputed_tokens}; first token in {stats.first_token_seconds:.3f} s",
    )
    return reply, change


def logged_reply(outcome: dict[str, Any], transcript: Transcript) -> Reply:
    """The reply that a turn gave, for a retry."""
    cited = [_cited(transcript.spans[id], *others) for id, *others in outcome["recalled"] if id in transcript.spans]
    return dataclasses.replace(Reply.from_dict(outcome | {"recalled": []}), recalled=cited)


def _recalled(part: Part, prompt: Prompt, kv: KVManager) -> Recalled:
    assert part.key
    choice = prompt.choices.get(part.span)
    tier: Tier = "recomputed" if part.origin is Origin.FRESH else kv.found_in.get(part.key, "hot")
    return _cited(part.span, tier, is_filler=bool(choice and choice.purpose is Purpose.FILLER))


def _cited(block: Summary, tier: Tier, is_filler: bool = False) -> Recalled:
    place = block.place
    section = " > ".join(place.titles) or None
    numbers = place.page, place.first_line, place.last_line
    return Recalled(block.source, block.text, tier, section, *numbers, place.is_header, is_filler)


def _scores(prompt: Prompt) -> Scores:
    matches = prompt.search.found[:_LOGGED_MATCHES] if prompt.search else ()
    filler = {block for block, choice in prompt.choices.items() if choice.purpose is Purpose.FILLER}
    return Scores(
        attention={span.id: rounded(share) for span, share in attention_shares(prompt.parts).items()},
        matches={match.block.id: rounded(match.score) for match in matches if match.score > 0},
        recalled=[part.span.id for part in prompt.recalled if part.span not in filler],
    )
