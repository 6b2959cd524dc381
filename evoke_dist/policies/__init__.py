"""Policies decide which KV a turn attends to and which KV is evicted from the hot tier. Each has its own file."""

from evoke_dist.blocks.summary import Match, Summary
from evoke_dist.context.plan import Plan
from evoke_dist.policies.interface import Episode, Folding, Policy, Pressure, TokenPolicy, Turn
from evoke_dist.policies.names import DEFAULT_POLICY, POLICIES, check_policy, make_policy

__all__ = [
    "DEFAULT_POLICY",
    "POLICIES",
    "Episode",
    "Folding",
    "Match",
    "Plan",
    "Policy",
    "Pressure",
    "Summary",
    "TokenPolicy",
    "Turn",
    "check_policy",
    "make_policy",
]
