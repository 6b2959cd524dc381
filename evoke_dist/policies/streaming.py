"""StreamingLLM: the sinks and the latest tokens. What leaves is never seen again."""

from collections.abc import Sequence

from evoke_dist.blocks.summary import Summary
from evoke_dist.policies.interface import Plan, Pressure, Turn


class StreamingPolicy:
    def plan(self, turn: Turn) -> Plan:
        return Plan(recent_tokens=turn.room_tokens)

    def eviction_order(self, blocks: Sequence[Summary], pressure: Pressure) -> list[Summary]:
        return sorted(blocks, key=lambda block: block.id)
