"""What every way of moving blocks offers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from evoke_dist.api.results import Tier
from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey

# Gets a block's key, the tier it was found in, and its checked payload, which is valid only during the call.
Deliver = Callable[[BlockKey, Tier, memoryview], None]


class Transport(Protocol):
    """Both calls raise UnavailableError at their deadline, and deliver nothing after they return."""

    name: str

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        """Delivers each block that the store has undamaged, in any order, and perhaps from other threads."""

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None: ...
