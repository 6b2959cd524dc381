"""A running service, as the Python client and the HTTP server use it: its engines and its router."""

import contextlib
import functools
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from ray import ObjectRef
from ray.actor import ActorProxy

from evoke_dist.actors.engine_client import Backoff, EngineClient
from evoke_dist.actors.protocol import ROUTER, Route
from evoke_dist.actors.remote import CallGuard, RemoteActor
from evoke_dist.actors.router.router import Router
from evoke_dist.api import limits
from evoke_dist.api.handle import RequestHandle
from evoke_dist.api.requests import Identity
from evoke_dist.api.results import Event, Progress, ServiceInfo
from evoke_dist.config import Settings
from evoke_dist.engine.calls import Call
from evoke_dist.errors import EvokeError, FencedError, UnavailableError
from evoke_dist.jobs.records import JobKey
from evoke_dist.jobs.spec import JobSpec, JobStatus
from evoke_dist.serving.access import Access
from evoke_dist.store.members import Roster
from evoke_dist.telemetry.journal import Entry

T = TypeVar("T")

_START_SECONDS = 4 * 3600.0  # a large model may have to be downloaded


class Service:
    def __init__(self, namespace: str, guard: CallGuard = contextlib.nullcontext) -> None:
        self.namespace, self.guard = namespace, guard
        self._router = RemoteActor[Router](ROUTER, namespace, guard)
        engines = EngineClient(namespace, self, guard)
        self.submit, self.close = engines.submit, engines.close

    def call(self, call: Call[T], report: Callable[[Progress], None] | None = None) -> T:
        """Blocks until the result is there. `report` runs on the calling thread."""
        if report is None:
            return self.submit(call).result()
        with contextlib.closing(events := self.stream(call)):
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    result: T = end.value
                    return result
                if isinstance(event, Progress):
                    report(event)

    def call_all(self, calls: Sequence[Call[T]]) -> list[T]:
        """Runs the calls side by side. If one fails, the others are cancelled."""
        results, running = list[T](), deque[RequestHandle[T]]()
        try:
            for call in calls:
                if len(running) == limits.CONCURRENT_CALLS:
                    results.append(running.popleft().result())
                running.append(self.submit(call))
            return results + [handle.result() for handle in running]
        finally:
            for handle in running:
                handle.cancel()

    def stream(self, call: Call[T]) -> Generator[Event, None, T]:
        """Yields the request's events, and returns its result. Closing the generator cancels the request."""
        events = queue.SimpleQueue[Event | None]()
        with contextlib.closing(self.submit(call, events.put)) as handle:
            handle.future.add_done_callback(lambda _: events.put(None))
            yield from iter(events.get, None)
            return handle.result()

    async def find_route(self, session: Identity, avoid: str | None, prefix: bytes | None) -> Route | None:
        return await self._router.call_async(lambda router: router.route.remote(session, avoid, prefix))

    async def drop_route(self, session: Identity) -> None:
        await self._router.call_async(lambda router: router.unroute.remote(session))

    async def report_abandoned(self, session: Identity, request_id: str, cause: str) -> None:
        await self._router.call_async(lambda router: router.record_abandoned.remote(session, request_id, cause))

    def ask_router(self, method: Callable[[ActorProxy[Router]], "ObjectRef[T]"]) -> T:
        """Tries again while the router restarts, so the method must be safe to repeat."""
        backoff = Backoff()
        while True:
            try:
                return self._router.call(method)
            except (UnavailableError, FencedError) as error:
                time.sleep(backoff.delay_after(error))

    def wait_until_ready(self, report: Callable[[Progress], None]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while (waiting_for := self.readiness()) is not None:
            if isinstance(waiting_for, EvokeError):
                raise waiting_for
            if time.monotonic() > deadline:
                raise UnavailableError(f"the service was not ready after {_START_SECONDS:g} s ({waiting_for.step})")
            report(waiting_for)
            time.sleep(0.05)

    def readiness(self) -> Progress | EvokeError | None:
        return self.ask_router(lambda router: router.readiness.remote())

    def info(self) -> ServiceInfo:
        return self.ask_router(lambda router: router.info.remote())

    def settings(self) -> Settings:
        return self.ask_router(lambda router: router.settings.remote())

    @functools.cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """What a question gets for the arguments that it leaves out."""
        engines = self.info().engines if self.settings().model_sampling else []
        return engines[0].sampling_defaults if engines else {}

    def access(self) -> Access:
        return self.ask_router(lambda router: router.access.remote())

    def roster(self) -> Roster:
        return self.ask_router(lambda router: router.roster.remote())

    def metrics(self) -> bytes:
        return self.ask_router(lambda router: router.metrics.remote())

    def sessions(self, tenant: str) -> list[str]:
        return self.ask_router(lambda router: router.sessions.remote(tenant))

    def has_session(self, tenant: str, name: str) -> bool:
        return self.ask_router(lambda router: router.has_session.remote(tenant, name))

    def routed_sessions(self, tenant: str, folder: str) -> list[str]:
        return self.ask_router(lambda router: router.routed_sessions.remote(tenant, folder))

    def record_events(self, entries: list[Entry]) -> None:
        self.ask_router(lambda router: router.record_events.remote(entries))

    def upload_job_piece(self, job: JobKey, number: int, document: int, piece: str) -> None:
        self.ask_router(lambda router: router.upload_job_piece.remote(job, number, document, piece))

    def submit_job(self, spec: JobSpec) -> None:
        self.ask_router(lambda router: router.submit_job.remote(spec))

    def job_statuses(self, tenant: str, ids: list[str] | None) -> list[JobStatus]:
        return self.ask_router(lambda router: router.job_statuses.remote(tenant, ids))

    def job_results(self, job: JobKey) -> list[dict[str, Any]]:
        return self.ask_router(lambda router: router.job_results.remote(job))

    def cancel_job(self, job: JobKey) -> None:
        self.ask_router(lambda router: router.cancel_job.remote(job))

    def delete_job(self, job: JobKey) -> None:
        self.ask_router(lambda router: router.delete_job.remote(job))
