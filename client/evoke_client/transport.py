"""What a client needs from a way to reach a service. There are two: HTTP here, and Ray in evoke_dist."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from evoke_client.api.calls import Call
from evoke_client.api.results import Event
from evoke_client.files.reading import Decoded

T = TypeVar("T")
Emit = Callable[[Event], None]  # runs on an event loop, so it must not block


@dataclass(frozen=True)
class Profile:
    """Who the caller is, and the service's defaults for its new sessions and its questions."""

    tenant: str
    budget: int | None = None
    policy: str | None = None
    codec: str | None = None
    sampling: dict[str, float] = field(default_factory=dict)


class Transport(Protocol):
    """Use it from one event loop. Cancelling a task cancels its call."""

    async def profile(self) -> Profile: ...

    async def run(self, call: Call[T], emit: Emit | None = None) -> T:
        """It tries again after a failure. The call is applied at most once, and no text is emitted twice."""

    async def decode(self, data: bytes, name: str, encoding: str | None) -> Decoded:
        """Reads a file that is not plain UTF-8."""

    async def close(self) -> None: ...
