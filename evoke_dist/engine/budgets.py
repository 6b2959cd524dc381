"""Checks a session's budget, or chooses the default one."""

from evoke_client.errors import BudgetError, ContextLengthError, InputError
from evoke_dist.documents.cutting import BLOCK_TOKENS
from evoke_dist.model.loading import Model
from evoke_dist.policies.interface import Policy, TokenPolicy


def tiering_limit(budget: int | None, policy: Policy, model: Model) -> int | None:
    """The most that the budget can be. None if the policy cannot recall parts of a system prompt."""
    if not policy.bounded or isinstance(policy, TokenPolicy):
        return None
    return budget or min(model.decoder.shape.window_tokens, model.hot_tokens)


def resolve(budget: int | None, policy: Policy, protected_tokens: int, model: Model) -> int:
    window_tokens, hot_tokens = model.decoder.shape.window_tokens, model.hot_tokens
    if isinstance(policy, TokenPolicy) and model.decoder.rank.size > 1:
        raise InputError("this policy moves KV between heads, so it needs a tensor_parallel_size of 1")
    cache = model.decoder.cache
    if isinstance(policy, TokenPolicy) and (len(cache.pools) > 1 or cache.state_numbers):
        raise InputError(
            "this policy moves KV between layers, so it needs a model whose layers all keep the same pages"
        )
    if not policy.bounded:
        budget = min(window_tokens, hot_tokens)
    if budget is None:
        roomy = max(hot_tokens // 2, 2 * protected_tokens + 8 * BLOCK_TOKENS)
        budget = min(roomy, window_tokens, hot_tokens)
    if budget > window_tokens:
        raise BudgetError(f"the budget of {budget} tokens exceeds the model's window of {window_tokens}")
    if budget > hot_tokens:
        raise BudgetError(
            f"the budget of {budget} tokens exceeds the hot tier's {hot_tokens}: lower it, or raise hot_bytes"
        )
    least = protected_tokens + 2 * BLOCK_TOKENS
    if budget < least:
        raise (ContextLengthError if protected_tokens > budget // 2 > BLOCK_TOKENS else BudgetError)(
            f"the budget of {budget} tokens is too small: the system prompt and pinned text take {protected_tokens}, "
            f"so it must be at least {least}"
        )
    return budget
