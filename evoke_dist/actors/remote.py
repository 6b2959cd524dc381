"""Calls a named actor, from a thread or from a coroutine, and turns Ray's errors into this package's."""

import asyncio
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import ray
from ray import ObjectRef
from ray.actor import ActorHandle, ActorProxy
from ray.exceptions import RayActorError, RayError, RayTaskError

from evoke_dist.api.handle import RequestHandle
from evoke_dist.errors import CancelledError, EvokeError, UnavailableError

# This decorator only gives `handle.method.remote(...)` its types. Ray's own fails while Ray Client is connected.
if TYPE_CHECKING:
    remote_method = ray.method
else:

    def remote_method(method: "T") -> "T":
        return method


Actor = TypeVar("Actor")
T = TypeVar("T")

# Wraps each call through Ray. It may raise an error that explains better than Ray's why the service has gone.
CallGuard = Callable[[], contextlib.AbstractContextManager[None]]

ANSWER_SECONDS = 30.0
_START_SECONDS = 180.0
_starting = threading.Lock()


class RemoteActor(Generic[Actor]):
    """Use it as in `router.call(lambda actor: actor.info.remote())`, which mypy checks and an editor can follow."""

    def __init__(self, name: str, namespace: str, guard: CallGuard = contextlib.nullcontext) -> None:
        self._name, self._namespace, self._guard = name, namespace, guard
        self._who = f"the {name.partition('-')[0]}"
        self._handle: ActorProxy[Actor] | None = None

    def call(self, method: Callable[[ActorProxy[Actor]], "ObjectRef[T]"]) -> T:
        with self._connected() as handle:
            return get(method(handle), self._who)

    async def call_async(
        self, method: Callable[[ActorProxy[Actor]], "ObjectRef[T]"], timeout_seconds: float = ANSWER_SECONDS
    ) -> T:
        with self._connected() as handle, _translating_errors(self._who):
            reference = method(handle)
            async with asyncio.timeout(timeout_seconds):
                # Ray Client learns the reference's id a round trip later, and `future()` would block until then.
                if id_arrives := getattr(reference, "_id_future", None):
                    await _shielded(id_arrives)
                result: T = await _shielded(reference.future())
                return result

    @contextlib.contextmanager
    def _connected(self) -> Iterator[ActorProxy[Actor]]:
        with self._guard():
            if not ray.is_initialized():  # any call would start a new Ray
                raise EvokeError("the connection to Ray is closed")
            try:
                handle = self._handle = self._handle or ray.get_actor(self._name, self._namespace)
            except (ValueError, ConnectionError) as error:
                raise UnavailableError(f"{self._who} is not running") from error
            try:
                yield handle
            except UnavailableError:
                self._handle = None  # another actor may have taken its name
                raise
            except ConnectionError as error:
                raise EvokeError("the connection to the cluster is lost: connect again") from error


def _shielded(future: Future[T]) -> asyncio.Future[T]:
    """Ray fails if it finds one of its futures cancelled."""
    wrapped = asyncio.wrap_future(future)
    wrapped.add_done_callback(lambda done: done.exception())  # or asyncio would log an error that came too late
    return asyncio.shield(wrapped)


def kill(actor: ActorProxy[Any]) -> None:
    ray.kill(cast("ActorHandle[Any]", actor))


def get(reference: "ObjectRef[T]", who: str, timeout_seconds: float = ANSWER_SECONDS) -> T:
    with _translating_errors(who):
        return ray.get(reference, timeout=timeout_seconds)


def get_first(reference: "ObjectRef[T]", who: str) -> T:
    """Waits for a new actor's first answer. If it dies before that, the error gives the cause, and is not retried."""
    try:
        return get(reference, who, _START_SECONDS)
    except UnavailableError as error:
        if isinstance(error.__cause__, RayActorError):
            raise EvokeError(f"{who} did not start: {cause_of(error.__cause__)}") from error.__cause__
        raise


def cause_of(error: RayError) -> str:
    """Reduces Ray's report to one line: the last exception in its traceback, or else how the process ended."""
    if raised := re.findall(r"^  File .*\n(?: .*\n)*(\S.*)", str(error), re.MULTILINE):
        return str(raised[-1])
    return f"its process ended, perhaps by a crash or for lack of memory ({type(error).__name__})"


@contextlib.contextmanager
def _translating_errors(who: str) -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, EvokeError):
            raise error.cause from None
        raise EvokeError(f"{who} failed: {cause_of(error)}") from error
    except (RayError, TimeoutError) as error:
        raise UnavailableError(f"{who} did not answer ({type(error).__name__})") from error


def in_background(coroutine: Coroutine[Any, Any, T]) -> RequestHandle[T]:
    """Runs a coroutine on the one event loop that carries all of this process's requests to engines."""
    with _starting:
        loop = _loop()
    future, tasks = Future[T](), list[asyncio.Task[T]]()

    def start() -> None:
        tasks.append(task := loop.create_task(coroutine))
        task.add_done_callback(finish)

    def cancel() -> None:
        if not tasks[0].cancelling():  # a second cancellation would interrupt the cleanup
            tasks[0].cancel()

    def finish(task: asyncio.Task[T]) -> None:
        error = CancelledError("the request was cancelled") if task.cancelled() else task.exception()
        future.set_exception(error) if error else future.set_result(task.result())

    future.set_running_or_notify_cancel()
    loop.call_soon_threadsafe(start)
    return RequestHandle(future, functools.partial(loop.call_soon_threadsafe, cancel))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="evoke-requests", daemon=True).start()
    return loop
