"""StreamingLLM: the sinks and the latest tokens. What leaves is never seen again."""

from dataclasses import dataclass

from evoke_dist.policies.interface import Policy


@dataclass(frozen=True)
class StreamingPolicy(Policy):
    uses_matches = uses_attention = False
