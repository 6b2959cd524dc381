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
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references to them
        self._is_polling = False

    async def run(self, attempt: Attempt, emit: Callable[[Event], None]) -> Update:
        updates = self._updates[attempt.id] = asyncio.Queue()
        self._tasks.add(task := asyncio.create_task(self._start(attempt, polls=not self._is_polling)))
        task.add_done_callback(self._tasks.discard)
        self._is_polling = True
        try:
            while isinstance(update := await updates.get(), Update):
                for event in update.events:
                    emit(event)
                if update.done:
                    return update
            raise update
        except (Exception, asyncio.CancelledError):
            self._forget(attempt.id)
            with contextlib.suppress(EvokeError, TimeoutError):
                async with asyncio.timeout(_CANCEL_SECONDS):
                    await self._engine.call_async(lambda engine: engine.cancel.remote(self.mailbox, attempt.id))
            raise

    async def _start(self, attempt: Attempt, polls: bool) -> None:
        """With `polls`, the call is also the first poll, and this task polls until the connection has no attempts."""
        try:
            news = await self._engine.call_async(lambda engine: engine.start.remote(attempt, polls))
            if attempt.id in self._updates:
                self._started.add(attempt.id)
            while True:
                for id, update in news.items():
                    self._deliver(id, update)
                if not polls or not self._updates:
                    break
                news = await self._engine.call_async(lambda engine: engine.poll.remote(self.mailbox, [*self._started]))
        except Exception as error:  # a lost poll may have held any attempt's tokens, so all of them fail
            self.failed |= polls
            for id in list(self._updates) if polls else [attempt.id]:
                self._deliver(id, error)
        self._is_polling &= not polls

    def _deliver(self, attempt_id: str, update: Update | Exception) -> None:
        if attempt_id in self._updates:
            self._updates[attempt_id].put_nowait(update)
            if not isinstance(update, Update) or update.done:
                self._forget(attempt_id)

    def _forget(self, attempt_id: str) -> None:
        self._updates.pop(attempt_id, None)
        self._started.discard(attempt_id)
