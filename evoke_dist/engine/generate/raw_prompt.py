"""A raw prompt, with no template and no session. Its blocks are shared through the store like any others."""

from evoke_dist.blocks.summary import Summary, count_tokens, leading
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.engine.generate.prompt import Composer, Prompt, too_long, unkeyed
from evoke_dist.engine.ingest.reader import read_document
from evoke_dist.engine.kv.manager import Origin
from evoke_dist.engine.kv.working_set import parts
from evoke_dist.engine.session.log_entry import Change
from evoke_dist.errors import InputError
from evoke_dist.policies.interface import TokenPolicy, Turn
from evoke_dist.recall.index import SummaryIndex
from evoke_dist.recall.queries import queries_at_ends


def raw_prompt(composer: Composer, index: SummaryIndex) -> Prompt:
    """If it does not fit: its first block, as the sinks, then what its ends recall of its middle, then its tail."""
    work, message = composer.work, composer.asked
    budget, (first, *_), last = work.lease.budget_tokens, message.blocks, message.blocks[-1]
    if message.tokens <= budget - BLOCK_TOKENS * work.policy.bounded:
        earlier = parts(message.blocks[:-1], Origin.IN_PLACE)
        return Prompt([*earlier, *parts([last], Origin.FRESH)], [], recent=earlier[1:])
    if not work.policy.bounded:
        raise too_long(work, message.tokens)
    if isinstance(work.policy, TokenPolicy):
        raise InputError("this policy needs a session, and a raw prompt has none: use the chat route")
    if budget < 3 * BLOCK_TOKENS:
        raise InputError(f"a raw prompt longer than the budget needs one of at least {3 * BLOCK_TOKENS} tokens")
    read_document(work, message, budget)
    work.transcript.apply(Change(messages=[message]))
    tail = leading(reversed(message.blocks), max(budget // 8, BLOCK_TOKENS))[::-1]
    middle = message.blocks[1 : -len(tail)]
    index.add(middle)

    def latest(room_tokens: int) -> list[Summary]:
        return leading(reversed(middle), room_tokens)[::-1]

    search = composer.search(queries_at_ends(first.text, "".join(block.text for block in tail)))
    plan = work.policy.plan(Turn(budget - count_tokens([first, *tail]) - 1, latest, search.matches))
    recent = parts(latest(plan.recent_tokens), Origin.STORED)
    passages = [parts(run, Origin.STORED) for run in plan.recalled]
    placed = [*parts([unkeyed(first)], Origin.IN_PLACE), *(part for passage in passages for part in passage), *recent]
    return Prompt(placed + parts(map(unkeyed, tail), Origin.FRESH), [], recent, passages)
