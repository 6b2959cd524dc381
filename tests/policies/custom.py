"""A user's own policies, as docs/policies.md describes them."""

from dataclasses import dataclass

from evoke_dist.policies import Plan, Policy


@dataclass(frozen=True)
class BestFew(Policy):
    count: int = 1

    def plan(self, turn):
        return Plan(0, [[match.block] for match in turn.matches()[: self.count]])
