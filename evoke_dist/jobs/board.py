"""Runs submitted jobs, a few at a time. Jobs are stored in the pool, so a restarted router finds them again."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field
from typing import Any, TypeVar

from evoke_client.api import calls
from evoke_client.api.jobs import JobSpec, JobStatus, State
from evoke_client.api.results import Event, Progress
from evoke_client.errors import (
    AccessError,
    BusyError,
    CancelledError,
    CrashError,
    DiskError,
    EvokeError,
    FencedError,
    NotFoundError,
    QuotaError,
    StoreFullError,
    UnavailableError,
)
from evoke_client.units import format_bytes
from evoke_dist.api.internal import Erase, Submit
from evoke_dist.jobs import records
from evoke_dist.jobs.records import JobKey, JobRecord, Upload
from evoke_dist.store import survey
from evoke_dist.store.pool import StorePool
from evoke_dist.telemetry import journal
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport import store_pb2 as pb

_RETRY_SECONDS = 2.0
_PATIENCE_SECONDS = 900.0  # a job fails once it has failed for this long without finishing a step
_MIN_ATTEMPTS = 5  # no attempt uses more than its share of that time, and one with a lasting error uses all its share
_PASSING_ERRORS = (UnavailableError, FencedError, BusyError, CancelledError, DiskError, StoreFullError, AccessError)
_STOP_SECONDS = 0.2  # how soon a running job notices that it must stop
_ABANDONED_UPLOAD_SECONDS = 3600.0
_log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class _Job:
    key: JobKey
    status: JobStatus
    session: str
    stopping: threading.Event = field(default_factory=threading.Event)
    not_before: float = 0.0
    failing_seconds: float = 0.0


class JobBoard:
    def __init__(
        self, pool: StorePool, submit: Submit, counters: Counters, quotas_bytes: Mapping[str, int] | None = None
    ) -> None:
        self._pool = pool
        self._submit = submit
        self._counters = counters
        self._quotas_bytes = quotas_bytes or {}
        self._lock = threading.Condition()
        self._jobs: dict[JobKey, _Job] = {}
        self._waiting: dict[JobKey, _Job] = {}  # in order of submission
        self._running: dict[JobKey, _Job] = {}
        self._uploads: dict[JobKey, Upload] = {}
        self._strays: dict[JobKey, float] = {}  # documents that no waiting job owns, and when they were found
        self._max_running, self._closed = 0, False

    def load(self) -> None:
        """Loads the stored jobs that this board does not know yet."""
        keys, with_documents = records.stored_ids(self._pool)
        for key in keys:
            if key not in self._jobs:
                try:
                    self._enter(_Job(key, *records.status(self._pool, key)))
                except EvokeError as error:
                    _log.warning("job %s cannot be read: %s", key, error)
        for key in with_documents:
            self._strays.setdefault(key, time.monotonic())

    def tend(self, max_running: int) -> None:
        """Starts waiting jobs and discards abandoned uploads. The router calls it about once a second."""
        with self._lock:
            self._max_running = max_running
            self._start_waiting()
        last_seen = self._strays | {key: upload.touched for key, upload in list(self._uploads.items())}
        for key, seen in last_seen.items():
            if time.monotonic() - seen > _ABANDONED_UPLOAD_SECONDS:
                if key not in self._jobs or self._jobs[key].status.ended:
                    records.discard_documents(self._pool, key)
                self._uploads.pop(key, None)
                self._strays.pop(key, None)

    def upload(self, key: JobKey, number: int, document: int, piece: str) -> None:
        self._check_quota(key, len(piece.encode()))
        upload = self._uploads.pop(key, None) or Upload(self._pool, key)  # after a failure it is opened again
        upload.add(number, document, piece)
        self._uploads[key] = upload

    def submit(self, spec: JobSpec) -> None:
        """Durable on return. Submitting the same id again does nothing."""
        if (key := JobKey(spec.session.tenant, spec.id)) not in self._jobs:
            self._check_quota(key, len(repr(spec)))
            record = JobRecord(self._pool, key)
            record.begin(spec)
            self._uploads.pop(key, None)
            self._enter(_Job(key, record.status, spec.session.name))

    def statuses(self, tenant: str, ids: list[str] | None) -> list[JobStatus]:
        with self._lock:
            own = (
                [key for key in self._jobs if key.tenant == tenant]
                if ids is None
                else [JobKey(tenant, id) for id in ids]
            )
            jobs = [self._job(key) for key in own]
        return [job.status for job in jobs] if ids else sorted((job.status for job in jobs), key=lambda s: s.submitted)

    def results(self, key: JobKey) -> list[dict[str, Any]]:
        self._job(key)
        return records.results(self._pool, key)

    def cancel(self, key: JobKey) -> None:
        """Durable on return. Answers that the job already has are kept."""
        with self._lock:
            job = self._job(key)
            job.stopping.set()
            if not self._lock.wait_for(lambda: key not in self._running, 20):
                raise UnavailableError(f"job {key} has not stopped yet")
            if self._waiting.pop(key, None) is None:
                return
        try:
            self._end(job, JobRecord(self._pool, key), "cancelled")
        except EvokeError:
            with self._lock:
                self._waiting[key] = job
            raise

    def delete(self, key: JobKey) -> None:
        """A job that failed may not have been ended cleanly, so its session and its documents are looked for again."""
        self.cancel(key)
        record = JobRecord(self._pool, key)
        if record.entries and not record.spec.keeps_session:
            session = record.spec.session
            if survey.has_log(self._pool.members, pb.LogName(tenant=session.tenant, name=session.name)):
                self._free_session(record)
        records.discard_documents(self._pool, key)
        record.delete()
        with self._lock:
            self._jobs.pop(key, None)

    def delete_all(self, tenant: str) -> int:
        """Deletes a tenant's jobs, and the documents of its unfinished uploads. Returns the number of jobs."""
        jobs, with_documents = records.stored_ids(self._pool)
        own = [key for key in jobs if key.tenant == tenant]
        for key in own:
            if key in self._jobs:
                self.delete(key)
            else:  # it cannot be read
                records.erase_unreadable(self._pool, key)
        for key in with_documents:
            if key.tenant == tenant:
                self._uploads.pop(key, None)
                records.discard_documents(self._pool, key)
        return len(own)

    def close(self) -> None:
        """Stops the running jobs. The next board resumes them."""
        with self._lock:
            self._closed = True
            for job in self._running.values():
                job.stopping.set()
            self._lock.wait_for(lambda: not self._running, 20)

    def _check_quota(self, key: JobKey, more_bytes: int) -> None:
        """A job that is refused keeps none of its documents."""
        quota_bytes = self._quotas_bytes.get(key.tenant)
        if quota_bytes is None:
            return
        used_bytes = self._pool.charge(key.tenant, more_bytes, quota_bytes)
        if used_bytes + more_bytes > quota_bytes:
            if self._uploads.pop(key, None):
                records.discard_documents(self._pool, key)
            raise QuotaError(
                f"tenant {key.tenant!r} stores {format_bytes(used_bytes)} of its quota of {format_bytes(quota_bytes)}, "
                f"and this job needs {format_bytes(more_bytes)} more: delete a session or a job"
            )

    def _job(self, key: JobKey) -> _Job:
        if key not in self._jobs:
            raise NotFoundError(f"there is no job {key.id!r}")
        return self._jobs[key]

    def _enter(self, job: _Job) -> None:
        with self._lock:
            if self._jobs.setdefault(job.key, job) is job and not job.status.ended:
                self._waiting[job.key] = job
                self._start_waiting()

    def _start_waiting(self) -> None:
        """Jobs of one session run in the order of their submission."""
        if self._closed or len(self._running) >= self._max_running:
            return
        busy = {(job.key.tenant, job.session) for job in self._running.values()}
        for job in sorted(self._waiting.values(), key=lambda job: job.status.submitted):
            ready = (
                (job.key.tenant, job.session) not in busy
                and time.monotonic() >= job.not_before
                and not job.stopping.is_set()
            )
            if ready and len(self._running) < self._max_running:
                self._running[job.key] = self._waiting.pop(job.key)
                threading.Thread(target=self._attempt, args=(job,), name="evoke-job", daemon=True).start()
            busy.add((job.key.tenant, job.session))

    def _attempt(self, job: _Job) -> None:
        began, before = time.monotonic(), job.status
        with journal.request_context(job.key.id, job.key.tenant, job.session):
            try:
                self._run(job, JobRecord(self._pool, job.key))
            except Exception as error:  # the job is durable, so whatever went wrong, it may go on later
                if (job.status.documents_read, job.status.answers) != (before.documents_read, before.answers):
                    job.failing_seconds = 0.0
                if not job.stopping.is_set():
                    self._retry_or_fail(job, error, time.monotonic() - began)
        with self._lock:
            del self._running[job.key]
            if not job.status.ended:
                job.status = dataclasses.replace(job.status, state="queued")
                job.not_before = time.monotonic() + _RETRY_SECONDS
                self._waiting[job.key] = job
            self._start_waiting()
            self._lock.notify_all()

    def _retry_or_fail(self, job: _Job, error: Exception, attempt_seconds: float) -> None:
        cause = str(error) if isinstance(error, EvokeError) else f"{type(error).__name__}: {error}"
        share_seconds = _PATIENCE_SECONDS / _MIN_ATTEMPTS
        if _may_pass(error):
            share_seconds = min(attempt_seconds + _RETRY_SECONDS, share_seconds)
        elif isinstance(error, CrashError):
            share_seconds = _PATIENCE_SECONDS
        job.failing_seconds += share_seconds
        if job.failing_seconds < _PATIENCE_SECONDS:
            self._counters.add("jobs/retried")
            return _log.warning("job %s will be tried again: %s", job.key, error)
        steps: list[Callable[[], None]] = [
            lambda: self._free_session(JobRecord(self._pool, job.key)),
            lambda: records.discard_documents(self._pool, job.key),
            lambda: JobRecord(self._pool, job.key).end("failed", cause),
        ]
        for step in steps:  # any of them may be what keeps failing
            try:
                step()
            except Exception as other:
                _log.warning("job %s was not ended cleanly: %s", job.key, other)
        self._set_ended(job, dataclasses.replace(job.status, state="failed", error=cause))

    def _run(self, job: _Job, record: JobRecord) -> None:
        try:
            if not record.status.ended:
                self._steps(job, record)
        except EvokeError as error:
            if _may_pass(error):
                raise
            return self._end(job, record, "failed", str(error))
        cause = record.answer_errors
        self._end(job, record, "failed" if cause else "done", cause)

    def _steps(self, job: _Job, record: JobRecord) -> None:
        """Each step has a request id of its own, so one that is repeated after a failure adds nothing twice."""
        spec, before = record.spec, record.status

        def show(event: Event | None = None) -> None:
            share = event.done / event.total if isinstance(event, Progress) and event.total else 0.0
            job.status = dataclasses.replace(record.status, state="running", share_of_document=share)

        def perform(step: str, call: calls.Call[T]) -> T:
            if job.stopping.is_set():
                raise CancelledError("the job was stopped")
            show()
            handle = self._submit(call, show if isinstance(call, calls.Add) else None, f"{spec.id}/{step}")
            while not wait([handle.future], _STOP_SECONDS).done:
                if job.stopping.is_set():
                    handle.cancel()
            return handle.result()

        opened = perform("open", calls.Open(spec.session))
        has_questions = before.answers < before.questions
        first = record.documents_in(opened.context_tokens) if has_questions else before.documents_read
        if first < before.documents:
            for index, addition in enumerate(records.documents(self._pool, job.key, spec.documents)):
                if index >= first:
                    added = perform(f"add {index}", calls.Add(spec.session, addition))
                    if index >= before.documents_read:
                        record.document_read(added.context_tokens)
        for index, question in enumerate(spec.questions[before.answers :], before.answers):
            reply = perform(f"ask {index}", calls.Ask(spec.session, question))
            record.answered(question, reply)

    def _end(self, job: _Job, record: JobRecord, state: State, error: str | None = None) -> None:
        """Frees the job's space first, so that its final state can be logged even when the log is full."""
        if not record.status.ended:
            self._free_session(record)
            records.discard_documents(self._pool, job.key)
            with contextlib.suppress(StoreFullError):
                record.end(state, error)
        status = record.status
        self._set_ended(job, status if status.ended else dataclasses.replace(status, state=state, error=error))

    def _free_session(self, record: JobRecord) -> None:
        spec = record.spec
        if spec.keeps_session:
            self._submit(calls.Release(spec.session)).result()
        else:
            record.note_cached_keys(self._submit(Erase(spec.session, keeps_kv=True)).result())

    def _set_ended(self, job: _Job, status: JobStatus) -> None:
        self._counters.add(f"jobs/{status.state}")
        if status.state == "failed":
            _log.warning("job %s failed: `evoke jobs` shows why", job.key)  # the cause may quote its documents
        job.status = status


def _may_pass(error: Exception) -> bool:
    """Whether the cause is in the cluster. A used-up quota is the tenant's own, so it fails the job at once."""
    return isinstance(error, _PASSING_ERRORS) and not isinstance(error, QuotaError)
