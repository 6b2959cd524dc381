"""Lays out a raw prompt, which has no chat template and no session. Its blocks are shared like any others."""

from evoke_client.errors import ContextLengthError, InputError
from evoke_dist.blocks.summary import Summary, count_tokens, take_fitting, text_of
from evoke_dist.context.queries import end_queries
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.generate.layout import Prompt, unkeyed
from evoke_dist.engine.generate.prompt import PromptBuilder, ReadDocument, too_long
from evoke_dist.engine.kv.parts import Origin, parts
from evoke_dist.engine.scheduler.needs import Lane, Offload
from evoke_dist.engine.session.change import Change
from evoke_dist.engine.session.transcript import Transcript
from evoke_dist.policies.interface import TokenPolicy, Turn
from evoke_dist.recall.index import SummaryIndex


async def raw_prompt(
    builder: PromptBuilder, transcript: Transcript, index: SummaryIndex, read_document: ReadDocument, is_scored: bool
) -> Prompt:
    """A prompt that does not fit becomes: its first block, the blocks that its two ends recall, and its tail."""
    message, policy, budget = builder.asked, builder.policy, builder.budget_tokens
    if is_scored:
        if message.tokens > budget:
            raise ContextLengthError(
                f"the log-probabilities of a prompt need all of it in view, and its {message.tokens} tokens "
                f"do not fit the budget of {budget}"
            )
        whole = parts(message.blocks, Origin.FRESH)
        return Prompt(whole, [], recent=whole[1:-1])
    if message.tokens <= budget - BLOCK_TOKENS * policy.bounded:
        earlier = parts(message.blocks[:-1], Origin.IN_PLACE)
        return Prompt([*earlier, *parts(message.blocks[-1:], Origin.FRESH)], [], recent=earlier[1:])
    if not policy.bounded:
        raise too_long(message.tokens, budget)
    if isinstance(policy, TokenPolicy):
        raise InputError("this policy needs a session, and a raw prompt has none: use the chat route")
    if budget < 3 * BLOCK_TOKENS:
        raise InputError(f"a raw prompt longer than the budget needs one of at least {3 * BLOCK_TOKENS} tokens")
    await read_document(message, budget)
    transcript.apply(Change(messages=[message]))
    first, tail = message.blocks[0], take_fitting(reversed(message.blocks), max(budget // 8, BLOCK_TOKENS))[::-1]
    middle = message.blocks[1 : -len(tail)]
    await Offload(Lane.BULK, lambda: index.add(middle), abandonable=True)
    search = builder.search(end_queries(first.text, text_of(tail)))
    if policy.uses_matches:
        await search.run()

    def latest(room_tokens: int) -> list[Summary]:
        return take_fitting(reversed(middle), room_tokens)[::-1]

    turn = Turn(budget - count_tokens([first, *tail]) - 1, latest, lambda: search.found)
    plan = await Offload(Lane.CPU, lambda: builder.checked_plan(turn))
    best = [block for passage in plan.recalled for block in passage]
    recent = sorted(set(latest(plan.recent_tokens)).difference(best), key=lambda block: block.id)
    taken = {*best, *recent, *plan.passed_over}
    weaker = (match.block for match in search.found if plan.fills and match.block not in taken)
    spare_tokens = turn.room_tokens - count_tokens(best + recent) - BLOCK_TOKENS
    filler = sorted(take_fitting(weaker, spare_tokens), key=lambda block: block.id)
    recalled = parts(filler + best, Origin.STORED)
    recent_parts = parts(recent, Origin.STORED)
    placed = (
        parts([unkeyed(first)], Origin.IN_PLACE) + recalled + recent_parts + parts(map(unkeyed, tail), Origin.FRESH)
    )
    first_to_go = recalled[: len(filler)] + recent_parts + recalled[len(filler) :]
    return Prompt(placed, [], expendable=[[part] for part in reversed(first_to_go)], recalled=recalled)
