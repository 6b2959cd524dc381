"""A sliding window with no attention sinks. It is a baseline that shows how most models degrade without them."""

from dataclasses import dataclass

from evoke_dist.context.plan import Plan
from evoke_dist.policies.interface import Policy, Turn


@dataclass(frozen=True)
class WindowPolicy(Policy):
    uses_matches = uses_attention = False

    def plan(self, turn: Turn) -> Plan:
        return Plan(recent_tokens=turn.room_tokens, sinks=False)
