"""The interface that every block transport implements."""

from collections.abc import Callable, Sequence
from typing import Protocol

from evoke_client.api.results import Tier
from evoke_dist.blocks.format import Buffer
from evoke_dist.blocks.keys import BlockKey

# A callback that gets a block's key, its tier and its verified payload. The payload is valid only during the call.
Deliver = Callable[[BlockKey, Tier, memoryview], None]


class Transport(Protocol):
    """Both methods raise UnavailableError when they time out. `read` never calls `deliver` after it has returned."""

    name: str

    def read(self, keys: Sequence[BlockKey], deliver: Deliver, timeout_seconds: float) -> None:
        """Calls `deliver` for each block that the store has intact, in any order and possibly from other threads."""

    def write(self, blocks: Sequence[Buffer], timeout_seconds: float) -> None: ...
