"""Runs the submitted jobs, a few at a time. Only their statuses are in memory: a new board finds them in the pool."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evoke_dist.errors import CancelledError, EvokeError, FencedError, InputError, StoreFullError, UnavailableError
from evoke_dist.jobs import records
from evoke_dist.jobs.records import JobRecord, Upload
from evoke_dist.jobs.spec import JobSpec, JobStatus, State
from evoke_dist.results import Progress, Reply
from evoke_dist.store.pool import StorePool

_RETRY_SECONDS = 2.0
_ABANDONED_UPLOAD_SECONDS = 3600.0
_log = logging.getLogger(__name__)

Perform = Callable[..., Any]  # as Service.call


@dataclass
class _Job:
    status: JobStatus
    session: str
    stopping: threading.Event = field(default_factory=threading.Event)
    not_before: float = 0.0


class JobBoard:
    def __init__(self, pool: StorePool, perform: Perform) -> None:
        self._pool, self._perform = pool, perform
        self._lock = threading.Condition()
        self._jobs: dict[str, _Job] = {}
        self._waiting: dict[str, _Job] = {}  # in order of submission
        self._running: dict[str, _Job] = {}
        self._uploads: dict[str, Upload] = {}
        self._strays: dict[str, float] = {}  # documents that no waiting job owns, and when they were found
        self._places, self._closed = 0, False

    def load(self) -> None:
        """Learns of the jobs that the pool has and this board does not."""
        ids, with_documents = records.stored_ids(self._pool)
        for id in ids:
            if id not in self._jobs:
                try:
                    self._enter(_Job(*records.status(self._pool, id)))
                except EvokeError as error:
                    _log.warning("job %s cannot be read: %s", id, error)
        for id in with_documents:
            self._strays.setdefault(id, time.monotonic())

    def tend(self, places: int) -> None:
        """Called every second or so, with the number of jobs that may run at once."""
        with self._lock:
            self._places = places
            self._start_waiting()
        last_seen = self._strays | {id: upload.touched for id, upload in list(self._uploads.items())}
        for id, seen in last_seen.items():
            if time.monotonic() - seen > _ABANDONED_UPLOAD_SECONDS:
                if id not in self._jobs or self._jobs[id].status.ended:
                    records.discard_documents(self._pool, id)
                self._uploads.pop(id, None)
                self._strays.pop(id, None)

    def upload(self, id: str, number: int, document: int, piece: str) -> None:
        upload = self._uploads.pop(id, None) or Upload(self._pool, id)  # one that fails is opened anew
        upload.add(number, document, piece)
        self._uploads[id] = upload

    def submit(self, spec: JobSpec) -> None:
        """Durable on return. Submitting the same id again does nothing."""
        if spec.id not in self._jobs:
            record = JobRecord(self._pool, spec.id)
            record.begin(spec)
            self._uploads.pop(spec.id, None)
            self._enter(_Job(record.status, spec.session.name))

    def statuses(self, ids: list[str] | None) -> list[JobStatus]:
        with self._lock:
            jobs = list(self._jobs.values()) if ids is None else [self._job(id) for id in ids]
        return [job.status for job in jobs] if ids else sorted((job.status for job in jobs), key=lambda s: s.submitted)

    def results(self, id: str) -> list[dict[str, Any]]:
        self._job(id)
        return records.results(self._pool, id)

    def cancel(self, id: str) -> None:
        """Durable on return. Answers that the job already has are kept."""
        with self._lock:
            job = self._job(id)
            job.stopping.set()
            if not self._lock.wait_for(lambda: id not in self._running, 20):
                raise UnavailableError(f"job {id} has not stopped yet")
            if self._waiting.pop(id, None) is None:
                return
        try:
            self._end(job, JobRecord(self._pool, id), "cancelled")
        except EvokeError:
            with self._lock:
                self._waiting[id] = job
            raise

    def delete(self, id: str) -> None:
        self.cancel(id)
        records.delete(self._pool, id)
        with self._lock:
            self._jobs.pop(id, None)

    def close(self) -> None:
        """Running jobs stop where they are, for the next board to resume."""
        with self._lock:
            self._closed = True
            for job in self._running.values():
                job.stopping.set()
            self._lock.wait_for(lambda: not self._running, 20)

    def _job(self, id: str) -> _Job:
        if id not in self._jobs:
            raise InputError(f"there is no job {id!r}")
        return self._jobs[id]

    def _enter(self, job: _Job) -> None:
        with self._lock:
            if self._jobs.setdefault(job.status.id, job) is job and not job.status.ended:
                self._waiting[job.status.id] = job
                self._start_waiting()

    def _start_waiting(self) -> None:
        """Jobs of one session run in the order of their submission."""
        if self._closed or len(self._running) >= self._places:
            return
        busy = {job.session for job in self._running.values()}
        for job in sorted(self._waiting.values(), key=lambda job: job.status.submitted):
            ready = job.session not in busy and time.monotonic() >= job.not_before and not job.stopping.is_set()
            if ready and len(self._running) < self._places:
                self._running[job.status.id] = self._waiting.pop(job.status.id)
                threading.Thread(target=self._attempt, args=(job,), name="evoke-job", daemon=True).start()
            busy.add(job.session)

    def _attempt(self, job: _Job) -> None:
        try:
            self._run(job, JobRecord(self._pool, job.status.id))
        except Exception as error:  # the job is durable, so whatever went wrong, it can go on later
            if not isinstance(error, CancelledError):
                _log.warning("job %s will be tried again: %r", job.status.id, error)
        with self._lock:
            del self._running[job.status.id]
            if not job.status.ended:
                job.status = dataclasses.replace(job.status, state="queued")
                job.not_before = time.monotonic() + _RETRY_SECONDS
                self._waiting[job.status.id] = job
            self._start_waiting()
            self._lock.notify_all()

    def _run(self, job: _Job, record: JobRecord) -> None:
        try:
            if not record.status.ended:
                self._steps(job, record)
        except (UnavailableError, FencedError, CancelledError):
            raise
        except EvokeError as error:
            return self._end(job, record, "failed", str(error))
        self._end(job, record, "done")

    def _steps(self, job: _Job, record: JobRecord) -> None:
        """Each step has a request id of its own, so one that is repeated after a failure adds nothing twice."""
        spec, before = record.spec, record.status

        def show(progress: Progress | None = None) -> None:
            share = progress.done / progress.total if progress and progress.total else 0.0
            job.status = dataclasses.replace(record.status, state="running", share_of_document=share)

        def perform(step: str, method: str, *arguments: Any, **named: Any) -> Any:
            show()
            return self._perform(
                method, spec.session, *arguments, request_id=f"{spec.id}/{step}", stopping=job.stopping, **named
            )

        perform("open", "open")
        if before.documents_read < before.documents:
            for index, (document, text) in enumerate(
                zip(spec.documents, records.documents(self._pool, spec.id), strict=True)
            ):
                if index >= before.documents_read:
                    perform(f"add {index}", "add", document.with_text(text), report=show)
                    record.document_read()
        for index, question in enumerate(spec.questions[before.answers :], before.answers):
            reply: Reply = perform(f"ask {index}", "ask", question)
            record.answered(reply.as_result(question.text))

    def _end(self, job: _Job, record: JobRecord, state: State, error: str | None = None) -> None:
        """The job's space is freed first, so that even a full log has room for how it ended."""
        spec = record.spec
        if not record.status.ended:
            self._perform("release" if spec.keeps_session else "delete", spec.session)
            records.discard_documents(self._pool, spec.id)
            with contextlib.suppress(StoreFullError):
                record.end(state, error)
        job.status = (
            record.status if record.status.ended else dataclasses.replace(record.status, state=state, error=error)
        )
