"""The baseline: nothing is evicted, so a session ends at the model's window."""

from dataclasses import dataclass

from evoke_dist.policies.interface import Policy


@dataclass(frozen=True)
class FullPolicy(Policy):
    bounded = uses_attention = False
