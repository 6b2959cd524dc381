"""The baseline: nothing is evicted, so a session cannot grow past the model's context window."""

from dataclasses import dataclass

from evoke_dist.policies.interface import Policy


@dataclass(frozen=True)
class FullPolicy(Policy):
    bounded = uses_attention = False
