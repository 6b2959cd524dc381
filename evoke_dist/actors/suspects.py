"""Stops retrying a request that crashes engines, and spares the requests that only ran beside it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from evoke_client.errors import CrashError, EngineDiedError

_MAX_CRASHES = 2


@dataclass(eq=False)
class Crashes:
    """The engines that have died while they ran one request."""

    count: int = 0
    is_shared: bool = False  # another suspect ran on the last of them too


class Suspects:
    """A client's requests under which an engine has died. Use it from one event loop."""

    def __init__(self) -> None:
        self._running: dict[Crashes, str] = {}  # the engine of each
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self, crashes: Crashes) -> AsyncIterator[None]:
        """Requests that shared their second crash run one at a time, which shows whose fault it was."""
        async with self._turn if crashes.count >= _MAX_CRASHES else contextlib.nullcontext():
            yield

    @contextlib.asynccontextmanager
    async def attempt(self, crashes: Crashes, engine: str) -> AsyncIterator[None]:
        """Raises `CrashError` if the engine dies, and the request must not be tried again."""
        if crashes.count:
            self._running[crashes] = engine
        try:
            yield
        except EngineDiedError as error:
            if crashes.count:
                self._mark_shared(engine)
            crashes.count += 1
            if crashes.count >= _MAX_CRASHES + crashes.is_shared:
                raise CrashError(
                    f"{crashes.count} engines crashed while they ran this request, so it is not tried again"
                ) from error
            raise
        finally:
            self._running.pop(crashes, None)

    def _mark_shared(self, engine: str) -> None:
        together = [crashes for crashes, name in self._running.items() if name == engine]
        if len(together) > 1:
            for crashes in together:
                crashes.is_shared = True
