"""The client's side of the mailboxes: it starts attempts on engines, and polls each engine once for all of them."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

from ray import ObjectRef
from ray.exceptions import RayActorError

from evoke_client.api.calls import Add, EngineCall
from evoke_client.errors import EngineDiedError, EvokeError, UnavailableError
from evoke_client.transport import Emit
from evoke_dist.actors.protocol import Attempt, Route, Update
from evoke_dist.actors.remote import ANSWER_SECONDS, CallGuard, RemoteActor

_CANCEL_SECONDS = 3.0
_SILENT_SECONDS = 6.0  # an engine answers a poll within 2 s, even without news
_UPLOAD_CHARACTERS = 64_000  # a shorter document does not delay other calls


class EngineConnections:
    """Use it from one event loop."""

    def __init__(self, namespace: str, guard: CallGuard = contextlib.nullcontext) -> None:
        self._namespace = namespace
        self._guard = guard
        self._connections: dict[str, Connection] = {}

    def to(self, engine: str) -> "Connection":
        connection = self._connections.get(engine)
        if not connection or connection.failed:
            connection = Connection(RemoteActor(engine, self._namespace, self._guard))
            self._connections[engine] = connection
        return connection


class Connection:
    """The other side is `EngineActor`, whose `start`, `poll` and `cancel` it calls."""

    def __init__(self, engine: RemoteActor[Any]) -> None:
        self.mailbox = uuid.uuid4().hex
        self.failed = False
        self._engine = engine
        self.patience_seconds = _SILENT_SECONDS
        self._uploads = 0  # documents on their way, which delay every other call
        self._updates: dict[str, asyncio.Queue[Update | Exception]] = {}  # by attempt
        self._started: set[str] = set()  # the attempts that the engine has accepted, and not finished
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references to them
        self._is_polling = False

    async def check_ready(self) -> None:
        """Raises unless the engine is ready for requests."""
        await self._engine.call_async(lambda engine: engine.info.remote(), 2 * _SILENT_SECONDS)

    async def attempt(
        self, route: Route, call: EngineCall[Any], request_id: str, emit: Emit | None, failures: int = 0
    ) -> Update:
        """Runs the call once, and returns its last update. Raises if the engine is unreachable.

        The wait for a silent engine doubles with each of the request's earlier `failures`, in case it is only slow.
        """
        self.patience_seconds = max(self.patience_seconds, _SILENT_SECONDS * 2 ** min(failures, 2))
        attempt = Attempt(uuid.uuid4().hex, self.mailbox, request_id, route, call, emit is not None)
        updates = self._updates[attempt.id] = asyncio.Queue()
        self._spawn(self._start(attempt, polls=not self._is_polling))
        self._is_polling = True
        try:
            while isinstance(update := await updates.get(), Update):
                if emit:
                    for event in update.events:
                        emit(event)
                if update.done:
                    return update
            raise update
        except (Exception, asyncio.CancelledError):
            self._forget(attempt.id)
            cancelling = self._spawn(self._cancel(attempt.id))
            if not self.failed:  # a silent engine must not delay the retry
                await cancelling
            raise

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _cancel(self, attempt_id: str) -> None:
        with contextlib.suppress(EvokeError):
            await self._engine.call_async(
                lambda engine: engine.cancel.remote(self.mailbox, attempt_id), _CANCEL_SECONDS
            )

    async def _ask(
        self, method: Callable[..., "ObjectRef[dict[str, Update]]"], uploads: bool = False
    ) -> dict[str, Update]:
        self._uploads += uploads
        try:
            news = await self._engine.call_async(method, ANSWER_SECONDS if self._uploads else self.patience_seconds)
        except UnavailableError as error:
            if isinstance(error.__cause__, RayActorError):
                raise EngineDiedError(str(error)) from error
            raise
        finally:
            self._uploads -= uploads
        self.patience_seconds = _SILENT_SECONDS
        return news

    async def _start(self, attempt: Attempt, polls: bool) -> None:
        """With `polls`, the call is also the first poll, and this task polls until the connection has no attempts."""
        uploads = isinstance(attempt.call, Add) and len(attempt.call.addition.text) > _UPLOAD_CHARACTERS
        try:
            news = await self._ask(lambda engine: engine.start.remote(attempt, polls), uploads)
            if attempt.id in self._updates:
                self._started.add(attempt.id)
            while True:
                for id, update in news.items():
                    self._deliver(id, update)
                if not polls or not self._updates:
                    break
                news = await self._ask(lambda engine: engine.poll.remote(self.mailbox, [*self._started]))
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
