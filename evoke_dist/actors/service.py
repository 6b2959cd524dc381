"""A running service as its callers reach it. A request follows its session to another engine if one fails."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoke_dist.actors.embedded import local_ray
from evoke_dist.actors.protocol import Deployment, Handle, Request, Route, Update
from evoke_dist.actors.router import Router
from evoke_dist.config import Settings
from evoke_dist.errors import EvokeError, FencedError, UnavailableError
from evoke_dist.requests import SessionOptions
from evoke_dist.results import Progress

_ANSWER_SECONDS = 30.0
_CLOSE_SECONDS = 630.0
_START_SECONDS = 4 * 3600.0  # a large model may have to be downloaded
_FAILOVER_SECONDS = 120.0
_RETRY_SECONDS = 0.25
_ROUTER_THREADS = 32

Event = str | Progress


class Service:
    def __init__(self, router: Handle) -> None:
        self._router = router

    def ask_router(self, method: str, *arguments: Any, timeout_seconds: float = _ANSWER_SECONDS) -> Any:
        return _answer(getattr(self._router, method).remote(*arguments), "the router", timeout_seconds)

    def wait_until_ready(self, report: Callable[[Progress], None]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while (waiting_for := self.ask_router("readiness", timeout_seconds=_FAILOVER_SECONDS)) is not None:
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
    ) -> Any:
        """Runs one of Engine's methods on a session, and returns its result."""
        events = self.stream(method, options, *arguments, request_id=request_id, streams=report is not None)
        with contextlib.closing(events):
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    return end.value
                if report and isinstance(event, Progress):
                    report(event)

    def stream(
        self, method: str, options: SessionOptions, *arguments: Any, request_id: str | None = None, streams: bool = True
    ) -> Generator[Event, None, Any]:
        """Like `call`, but yields its events. Closing the generator cancels the request.

        Every attempt has the same request id, so that none is applied twice, and no text is yielded twice.
        """
        request_id, told = request_id or uuid.uuid4().hex, _Told()
        avoid, deadline = None, None
        while True:
            route: Route | None = None
            try:
                route = self.ask_router("route", options.tenant, options.name, avoid)
                if route is None:
                    raise UnavailableError("no engine is running")
                request = Request(request_id, route.tenure, method, (options, *arguments))
                with contextlib.closing(_updates(route, request, streams)) as updates:
                    for update in updates:
                        yield from told.news(update.events)
                if update.error:
                    route = None  # the engine itself is fine
                    raise update.error
                yield from told.rest(getattr(update.result, "text", "") if streams else "")
                return update.result
            except (UnavailableError, FencedError):
                deadline = deadline or time.monotonic() + _FAILOVER_SECONDS
                if time.monotonic() > deadline:
                    raise
                avoid, told.attempt = route.engine_name if route else None, ""
                time.sleep(_RETRY_SECONDS)


class _Told:
    """The text that the caller has been given, which a second attempt must repeat before it adds to it."""

    def __init__(self) -> None:
        self.text = self.attempt = ""

    def news(self, events: list[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Progress):
                yield event
            else:
                self.attempt += event
                yield from self.rest(self.attempt)

    def rest(self, text: str) -> Iterator[str]:
        if not (text.startswith(self.text) or self.text.startswith(text)):
            raise EvokeError("an engine failed in mid-reply, and the one that took over wrote another text")
        if new := text[len(self.text) :]:
            self.text = text
            yield new


def _updates(route: Route, request: Request, streams: bool) -> Generator[Update, None, None]:
    done, seen_events = False, 0
    try:
        update: Update = _answer(route.engine.start.remote(request, streams), "the engine")
        while not (done := update.done):
            yield update
            seen_events += len(update.events)
            update = _answer(route.engine.poll.remote(request.id, seen_events), "the engine")
        yield update
    finally:
        if not done and ray.is_initialized():
            with contextlib.suppress(UnavailableError):
                _answer(route.engine.cancel.remote(request.id), "the engine", timeout_seconds=3)


def _answer(reference: Any, who: str, timeout_seconds: float = _ANSWER_SECONDS) -> Any:
    try:
        return ray.get(reference, timeout=timeout_seconds)
    except RayTaskError as error:
        if isinstance(error.cause, EvokeError):
            raise error.cause from None
        raise EvokeError(f"{who} failed: {error.cause!r}") from error
    except RayError as error:
        raise UnavailableError(f"{who} did not answer ({type(error).__name__})") from error


@contextlib.contextmanager
def embedded_service(settings: Settings) -> Iterator[Service]:
    """The same actors as on a cluster, on this machine alone, for as long as the block lasts."""
    folders = {
        name: os.path.abspath(os.path.expanduser(value))
        for name in ("model", "embedder")
        if (value := getattr(settings, name)) and os.path.isdir(os.path.expanduser(value))
    }
    settings = settings.model_copy(update={"data_dir": settings.data_folder(), **folders})
    home = os.path.expanduser("~")
    with local_ray():
        node = ray.get_runtime_context().get_node_id()
        router: Handle = (
            ray.remote(Router)
            .options(
                num_cpus=0,
                max_concurrency=_ROUTER_THREADS,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            .remote(Deployment(settings, node, home, uuid.uuid4().hex))
        )
        service = Service(router)
        try:
            yield service
        finally:
            if ray.is_initialized():
                with contextlib.suppress(UnavailableError):
                    service.ask_router("close", timeout_seconds=_CLOSE_SECONDS)
                ray.kill(router)
