"""The blocking client. Each method runs the async client's method of the same name on the background loop."""

import atexit
import contextlib
import functools
import os
import queue
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from evoke_client.api.jobs import JobStatus
from evoke_client.api.requests import Question
from evoke_client.api.results import Progress, Reply
from evoke_client.background import Requests, in_background
from evoke_client.client import AsyncClient
from evoke_client.errors import InputError
from evoke_client.job import AsyncJob, OnStatus
from evoke_client.session import AsyncSession, OnProgress, Turn

A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")
P = ParamSpec("P")


class _Blocking(Generic[A]):
    def __init__(self, inner: A, requests: Requests) -> None:
        self._inner = inner
        self._requests = requests


def _events(
    requests: Requests, start: Callable[[Callable[[Any], None]], Coroutine[Any, Any, T]]
) -> Generator[Any, None, T]:
    """Yields what the coroutine emits, and returns its result. Closing the generator cancels the coroutine."""
    events = queue.SimpleQueue[Any]()
    with contextlib.closing(requests.start(start(events.put))) as handle:
        handle.future.add_done_callback(lambda _: events.put(None))
        yield from iter(events.get, None)
        return handle.result()


def _blocking(method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """A `progress` callback runs on the caller's thread, so it may block, raise, or use the client."""

    def run(self: _Blocking[A], /, *arguments: P.args, **named: P.kwargs) -> T:
        bound: Callable[..., Coroutine[Any, Any, T]] = functools.partial(method, self._inner, *arguments)
        progress: Any = named.get("progress")
        if not progress:
            return self._requests.start(bound(**named)).result()
        with contextlib.closing(_events(self._requests, lambda emit: bound(**named | {"progress": emit}))) as events:
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    result: T = end.value
                    return result
                progress(event)

    return functools.update_wrapper(run, method)


def _opening(
    kind: Callable[[T, Requests], B], method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], B]:
    """For a method whose result is a session or a job."""

    def run(self: _Blocking[A], /, *arguments: P.args, **named: P.kwargs) -> B:
        return kind(self._requests.start(method(self._inner, *arguments, **named)).result(), self._requests)

    return functools.update_wrapper(run, method)


class Stream(Iterator[str]):
    """The pieces of a reply. `reply` is set after the last one. Closing it early cancels the turn."""

    def __init__(self, requests: Requests, turn: Turn, progress: OnProgress | None) -> None:
        self.reply: Reply | None = None
        self._events = _events(requests, turn)
        self._progress = progress

    def __next__(self) -> str:
        try:
            while not isinstance(event := next(self._events), str):
                if self._progress and isinstance(event, Progress):
                    self._progress(event)
        except StopIteration as end:
            self.reply = self.reply or end.value
            raise StopIteration from None
        return event

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Session(_Blocking[AsyncSession]):
    """`Client.session` gives one."""

    add = _blocking(AsyncSession.add)
    add_file = _blocking(AsyncSession.add_file)
    remove = _blocking(AsyncSession.remove)
    recall = _blocking(AsyncSession.recall)
    prefetch = _blocking(AsyncSession.prefetch)
    ask = _blocking(AsyncSession.ask)
    info = _blocking(AsyncSession.info)
    files = _blocking(AsyncSession.files)
    release = _blocking(AsyncSession.release)
    delete = _blocking(AsyncSession.delete)

    @property
    def name(self) -> str:
        return self._inner.name

    def stream(
        self,
        question: str,
        max_tokens: int = Question.max_tokens,
        remember: bool = True,
        *,
        progress: OnProgress | None = None,
        **sampling: Any,
    ) -> Stream:
        """Like `ask`, but gives the reply in pieces."""
        return Stream(self._requests, self._inner.stream(question, max_tokens, remember, **sampling).turn, progress)


class Job(_Blocking[AsyncJob]):
    """A job belongs to the service: it goes on after this client has gone."""

    status = _blocking(AsyncJob.status)
    results = _blocking(AsyncJob.results)
    cancel = _blocking(AsyncJob.cancel)
    delete = _blocking(AsyncJob.delete)

    @property
    def id(self) -> str:
        return self._inner.id

    def wait(self, timeout: float | None = None, progress: OnStatus | None = None) -> JobStatus:
        """Returns once the job is done, has failed or was cancelled. Raises TimeoutError after `timeout` seconds."""
        return _blocking(AsyncJob.wait)(self, timeout, progress=progress)


class Served(Protocol):
    url: str
    grpc_address: str | None

    def check(self) -> None:
        """Raises if the server has ended, and could not be started again."""


class Client(_Blocking[AsyncClient]):
    """Thread-safe. Requests to one session run one at a time; different sessions are batched together."""

    attached = False  # to an embedded service that another process owns

    session = _opening(Session, AsyncClient.session)
    complete = _blocking(AsyncClient.complete)
    submit = _opening(Job, AsyncClient.submit)
    jobs = _blocking(AsyncClient.jobs)
    sessions = _blocking(AsyncClient.sessions)
    info = _blocking(AsyncClient.info)

    def __init__(self, inner: AsyncClient, address: str | None) -> None:
        """Use `connect`."""
        super().__init__(inner, Requests())
        self.address = address
        self._requests.start(inner.__aenter__()).result()
        self.tenant = self._requests.start(inner.tenant()).result()
        atexit.register(self.close)

    def job(self, id: str) -> Job:
        return Job(self._inner.job(id), self._requests)

    def serve(self, host: str = "127.0.0.1", port: int = 8000, grpc_port: int | Sequence[int] = ()) -> Served:
        """Serves HTTP at the result's `url`, from a cluster's head, until this client closes.

        With a `grpc_port`, or several to try in turn, it serves inspection at the result's `grpc_address` too.
        """
        raise InputError(f"{self.address} is served already: another server needs the cluster's ray:// address")

    def close(self) -> None:
        """Cancels the requests in progress, and disconnects."""
        atexit.unregister(self.close)
        self._requests.cancel()
        in_background(self._inner.close()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    address: str,
    api_key: str | None = None,
    *,
    tenant: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    budget: int | None = None,
    policy: str | None = None,
    codec: str | None = None,
) -> Client:
    """Connects to the server at `http://HOST:PORT`, and checks the key. The arguments are those of `AsyncClient`."""
    inner = AsyncClient(address, api_key, tenant=tenant, tls_ca=tls_ca, budget=budget, policy=policy, codec=codec)
    return Client(inner, address)
