"""Calls a named actor, and turns Ray's errors into this package's."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import ray
from ray import ObjectRef
from ray.actor import ActorHandle, ActorProxy
from ray.exceptions import RayActorError, RayError, RayTaskError

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.actors import ray_internals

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


class RemoteActor(Generic[Actor]):
    """Use it as in `engine.call_async(lambda actor: actor.info.remote())`."""

    def __init__(self, name: str, namespace: str, guard: CallGuard = contextlib.nullcontext) -> None:
        self._name, self._namespace, self._guard = name, namespace, guard
        self._who = f"the {name.partition('-')[0]}"
        self._handle: ActorProxy[Actor] | None = None

    async def call_async(
        self, method: Callable[[ActorProxy[Actor]], "ObjectRef[T]"], timeout_seconds: float = ANSWER_SECONDS
    ) -> T:
        with self._connected() as handle, _translating_errors(self._who):
            reference = method(handle)
            async with asyncio.timeout(timeout_seconds):
                if id_arrives := ray_internals.pending_id(reference):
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
