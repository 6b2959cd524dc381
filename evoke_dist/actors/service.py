"""A running service as its callers reach it. A request follows its session to another engine if one fails."""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from evoke_dist.actors.protocol import ROUTER, Handle, Request, Route, Update
from evoke_dist.api.requests import SessionOptions
from evoke_dist.api.results import Event, Progress, Token
from evoke_dist.errors import CancelledError, EvokeError, FencedError, UnavailableError

_ANSWER_SECONDS = 30.0
_CANCEL_SECONDS = 3.0
_START_SECONDS = 4 * 3600.0  # a large model may have to be downloaded
_FAILOVER_SECONDS = 120.0
_RETRY_SECONDS = 0.25


class Service:
    def __init__(
        self,
        namespace: str,
        router: object = None,
        calling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """The router passes itself, and is then called directly. `calling` encloses each call through Ray."""
        self.namespace, self.calling = namespace, calling
        self._router = router
        self._handles: dict[str, Handle] = {}

    def ask_router(self, method: str, *arguments: Any) -> Any:
        """Waits for a router that is restarting, so the method must be safe to repeat."""
        patience = _Patience()
        while True:
            try:
                return self._ask(ROUTER, method, *arguments)
            except (UnavailableError, FencedError) as error:
                patience.wait(error)

    def wait_until_ready(self, report: Callable[[Progress], None]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while (waiting_for := self.ask_router("readiness")) is not None:
            if isinstance(waiting_for, EvokeError):
                raise waiting_for
            if time.monotonic() > deadline:
                raise UnavailableError(f"the service was not ready after {_START_SECONDS:g} s ({waiting_for.step})")
            report(waiting_for)
            time.sleep(0.1)

    def call(
        self,
        method: str,
        options: SessionOptions,
        *arguments: Any,
        report: Callable[[Progress], None] | None = None,
        request_id: str | None = None,
        stopping: threading.Event | None = None,
    ) -> Any:
        """Runs one of Engine's methods on a session, and returns its result."""
        events = self.stream(
            method, options, *arguments, request_id=request_id, streams=report is not None, stopping=stopping
        )
        with contextlib.closing(events):
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    return end.value
                if report and isinstance(event, Progress):
                    report(event)

    def stream(
        self,
        method: str,
        options: SessionOptions,
        *arguments: Any,
        request_id: str | None = None,
        streams: bool = True,
        stopping: threading.Event | None = None,
    ) -> Generator[Event, None, Any]:
        """Like `call`, but yields its events. Closing the generator cancels the request.

        Every attempt has the same request id, so that none is applied twice, and no text is yielded twice.
        """
        request_id, told, patience = request_id or uuid.uuid4().hex, _Told(), _Patience()
        avoid = None

        def check() -> None:
            if stopping and stopping.is_set():
                raise CancelledError("the request was cancelled")

        while True:
            check()
            route: Route | None = None
            try:
                if (route := self._ask(ROUTER, "route", options.tenant, options.name, avoid)) is None:
                    raise UnavailableError("no engine is running")
                request = Request(request_id, route.tenure, method, (options, *arguments))
                with contextlib.closing(self._updates(route.engine, request, streams)) as updates:
                    for update in updates:
                        yield from told.news(update.events)
                        if not update.done:
                            check()
                if update.error:
                    route = None  # the engine itself is fine
                    with self.calling():  # which may know a better reason
                        raise update.error
                yield from told.rest(getattr(update.result, "text", "") if streams else "")
                if method in ("release", "delete"):
                    self._ask(ROUTER, "unroute", options.tenant, options.name)
                return update.result
            except (UnavailableError, FencedError) as error:
                patience.wait(error)
                avoid, told.attempt = route.engine if route else None, ""

    def call_engine(self, engine: str, method: str, *arguments: Any) -> Any:
        """Runs a method that belongs to no session on the named engine, once."""
        *_, last = self._updates(engine, Request(uuid.uuid4().hex, "", method, arguments), streams=False)
        if last.error:
            raise last.error
        return last.result

    def _updates(self, engine: str, request: Request, streams: bool) -> Generator[Update, None, None]:
        done, seen_events = False, 0
        try:
            update: Update = self._ask(engine, "start", request, streams)
            while not (done := update.done):
                yield update
                seen_events += len(update.events)
                update = self._ask(engine, "poll", request.id, seen_events)
            yield update
        finally:
            if not done and ray.is_initialized():
                with contextlib.suppress(EvokeError):
                    self._ask(engine, "cancel", request.id, timeout_seconds=_CANCEL_SECONDS)

    def _ask(self, actor: str, method: str, *arguments: Any, timeout_seconds: float = _ANSWER_SECONDS) -> Any:
        if actor == ROUTER and self._router is not None:
            return getattr(self._router, method)(*arguments)
        with self.calling():
            return self._ask_through_ray(actor, method, arguments, timeout_seconds)

    def _ask_through_ray(self, actor: str, method: str, arguments: tuple[Any, ...], timeout_seconds: float) -> Any:
        who = f"the {actor.partition('-')[0]}"
        if not ray.is_initialized():  # any call would start a Ray of its own
            raise EvokeError("the connection to Ray is closed")
        try:
            handle = self._handles.get(actor) or self._handles.setdefault(actor, ray.get_actor(actor, self.namespace))
        except (ValueError, ConnectionError) as error:
            raise UnavailableError(f"{who} is not running") from error
        try:
            return answer(getattr(handle, method).remote(*arguments), who, timeout_seconds)
        except UnavailableError:
            self._handles.pop(actor, None)  # another may have taken its name
            raise
        except ConnectionError as error:
            raise EvokeError("the connection to the cluster is lost: connect again") from error


class _Patience:
    """Lets a request be tried again until one run of failures has lasted too long."""

    def __init__(self) -> None:
        self._first = self._last = -math.inf

    def wait(self, error: EvokeError) -> None:
        now = time.monotonic()
        self._first, self._last = now if now - self._last > _FAILOVER_SECONDS else self._first, now
        if now - self._first > _FAILOVER_SECONDS:
            raise error
        time.sleep(min(_RETRY_SECONDS + (now - self._first) / 8, 2.0))


class _Told:
    """The text that the caller has been given, which a second attempt must repeat before it adds to it."""

    def __init__(self) -> None:
        self.text = self.attempt = ""
        self.tokens = 0

    def news(self, events: list[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, str):
                self.attempt += event
            elif not isinstance(event, Token):
                yield event
            elif event.index == self.tokens:
                self.tokens += 1
                yield event
        yield from self.rest(self.attempt)

    def rest(self, text: str) -> Iterator[str]:
        if not (text.startswith(self.text) or self.text.startswith(text)):
            raise EvokeError("an engine failed in mid-reply, and the one that took over wrote another text")
        if new := text[len(self.text) :]:
            self.text = text
            yield new


def answer(reference: Any, who: str, timeout_seconds: float = _ANSWER_SECONDS) -> Any:
    try:
        return ray.get(reference, timeout=timeout_seconds)
    except RayTaskError as error:
        if isinstance(error.cause, EvokeError):
            raise error.cause from None
        raise EvokeError(f"{who} failed: {error.cause!r}") from error
    except RayError as error:
        raise UnavailableError(f"{who} did not answer ({type(error).__name__})") from error
