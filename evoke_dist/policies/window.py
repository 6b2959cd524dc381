"""The last tokens, with no sinks. Most models break down without them, which is what this policy is there to show."""

from dataclasses import dataclass

from evoke_dist.policies.interface import Plan, Policy, Turn


@dataclass(frozen=True)
class WindowPolicy(Policy):
    uses_matches = uses_attention = False

    def plan(self, turn: Turn) -> Plan:
        return Plan(recent_tokens=turn.room_tokens, sinks=False)
