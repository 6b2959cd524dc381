"""The client's side of the mailboxes: it starts attempts on engines, and polls each engine once for all of them."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from evoke_dist.actors.protocol import Attempt, Update
from evoke_dist.actors.remote import CallGuard, RemoteActor
from evoke_dist.api.results import Event
from evoke_dist.engine.calls import Call
from evoke_dist.errors import EvokeError

if TYPE_CHECKING:
    from evoke_dist.actors.engine_actor import EngineActor

_CANCEL_SECONDS = 3.0


class EngineConnections:
    """Use it from one event loop."""

    def __init__(self, namespace: str, guard: CallGuard = contextlib.nullcontext) -> None:
        self._namespace, self._guard = namespace, guard
        self._connections: dict[str, _Connection] = {}

    async def attempt(
        self, engine: str, call: Call[Any], request_id: str, route_epoch: str, emit: Callable[[Event], None] | None
    ) -> Update:
        """Runs the call once on the named engine, and returns its last update. Raises if the engine is unreachable."""
        if engine not in self._connections or self._connections[engine].failed:
            self._connections[engine] = _Connection(RemoteActor(engine, self._namespace, self._guard))
        connection = self._connections[engine]
        attempt = Attempt(uuid.uuid4().hex, connection.mailbox, request_id, route_epoch, call, emit is not None)
        return await connection.run(attempt, emit or (lambda _: None))


class _Connection:
    def __init__(self, engine: RemoteActor["EngineActor"]) -> None:
        self._engine, self.mailbox, self.failed = engine, uuid.uuid4().hex, False
        self._updates: dict[str, asyncio.Queue[Update | Exception]] = {}  # by attempt
        self._started: set[str] = set()  # the attempts that the engine has accepted, and not finished
        self._polling: asyncio.Task[None] | None = None

    async def run(self, attempt: Attempt, emit: Callable[[Event], None]) -> Update:
        updates = self._updates[attempt.id] = asyncio.Queue()
        starting = asyncio.create_task(self._start(attempt))
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            while isinstance(update := await updates.get(), Update):
                for event in update.events:
                    emit(event)
                if update.done:
                    return update
            raise update
        except (Exception, asyncio.CancelledError):
            self._forget(attempt.id)
            await asyncio.wait([asyncio.create_task(self._cancel(attempt, starting))], timeout=_CANCEL_SECONDS)
            raise

    async def _cancel(self, attempt: Attempt, starting: asyncio.Task[None]) -> None:
        """Goes on even after the caller has stopped waiting for it."""
        await starting  # Ray could otherwise deliver the cancellation first
        with contextlib.suppress(EvokeError):
            await self._engine.call_async(lambda engine: engine.cancel.remote(self.mailbox, attempt.id))

    async def _start(self, attempt: Attempt) -> None:
        try:
            await self._engine.call_async(lambda engine: engine.start.remote(attempt))
        except Exception as error:  # `run` raises it
            self._deliver(attempt.id, error)
        if attempt.id in self._updates:
            self._started.add(attempt.id)

    async def _poll(self) -> None:
        try:
            while self._updates:
                news = await self._engine.call_async(lambda engine: engine.poll.remote(self.mailbox, [*self._started]))
                for id, update in news.items():
                    self._deliver(id, update)
        except Exception as error:  # the lost answer may have held any attempt's tokens, so all of them fail
            self.failed = True
            for id in list(self._updates):
                self._deliver(id, error)

    def _deliver(self, attempt_id: str, update: Update | Exception) -> None:
        if attempt_id in self._updates:
            self._updates[attempt_id].put_nowait(update)
            if not isinstance(update, Update) or update.done:
                self._forget(attempt_id)

    def _forget(self, attempt_id: str) -> None:
        self._updates.pop(attempt_id, None)
        self._started.discard(attempt_id)
