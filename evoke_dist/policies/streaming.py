"""StreamingLLM: keeps the attention sinks and the most recent tokens. Evicted text is never recalled."""

from dataclasses import dataclass

from evoke_dist.policies.interface import Policy


@dataclass(frozen=True)
class StreamingPolicy(Policy):
    uses_matches = uses_attention = False
