"""Jobs in the store pool. Each has a log of its progress and, until it ends, another with its documents."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack

from evoke_client.api.jobs import Document, JobSpec, JobStatus, State
from evoke_client.api.requests import Addition, Question
from evoke_client.api.results import Reply
from evoke_client.errors import StoreError
from evoke_dist.store import survey
from evoke_dist.store.interface import SessionLog
from evoke_dist.store.pool import StorePool
from evoke_dist.transport.store_pb2 import LogName

VERSION = 1
_JOBS, _INPUTS = "/jobs", "/job inputs"  # after the tenant's name


class JobKey(NamedTuple):
    tenant: str
    id: str

    def __str__(self) -> str:
        return self.id


class JobRecord:
    """Opens a job's log as its only writer."""

    def __init__(self, pool: StorePool, job: JobKey) -> None:
        self._log = pool.open_log(job.tenant + _JOBS, job.id)
        self.entries = _decoded(payload for _, payload in self._log.read())

    @property
    def spec(self) -> JobSpec:
        return JobSpec.from_dict(self.entries[0]["spec"])

    @property
    def status(self) -> JobStatus:
        return _status(self.entries)

    @property
    def answer_errors(self) -> str | None:
        """Says which answers have an error, if any has."""
        results = (entry["result"] for entry in self.entries if "result" in entry)
        errors = [f"question {number}: {each['error']}" for number, each in enumerate(results, 1) if "error" in each]
        if len(errors) > 1:
            return f"{errors[0]} (and {len(errors) - 1} more)"
        return errors[0] if errors else None

    def begin(self, spec: JobSpec) -> None:
        if not self.entries:
            self._append(spec=dataclasses.asdict(spec), submitted=time.time())

    def document_read(self, context_tokens: int) -> None:
        self._append(read=True, context_tokens=context_tokens)

    def documents_in(self, context_tokens: int) -> int:
        """How many documents a session of this length has. From an object store or a backup, it may lack the last."""
        lengths = [entry.get("context_tokens", 0) for entry in self.entries if "read" in entry]
        while lengths and lengths[-1] > context_tokens:
            lengths.pop()
        return len(lengths)

    def answered(self, question: Question, reply: Reply) -> None:
        """A program will parse a structured answer, so one that is not whole is an error."""
        result = reply.as_result(question.text)
        if question.schema is not None or question.regex is not None:
            if reply.stop_string:
                result["error"] = f"the structured answer was cut at the stop string {reply.stop_string!r}"
            elif reply.finish_reason == "length":
                tokens = reply.stats.generated_tokens
                result["error"] = f"the structured answer was cut after {tokens:,} tokens: raise max_tokens"
        self._append(result=result)

    def note_cached_keys(self, keys: Iterable[bytes]) -> None:
        """The job's temporary session has left these blocks as a cache. They are erased with the job."""
        self._log.note_keys(keys)

    def delete(self) -> None:
        keys = self._log.unused_keys()
        has_worked = any("read" in entry or "result" in entry for entry in self.entries)
        lacks_keys = has_worked and not self.spec.keeps_session and not keys  # after a crash, or from an older release
        self._log.delete()
        self._log.erase(keys, confirms=not lacks_keys)

    def end(self, state: State, error: str | None = None) -> None:
        self._append(state=state, error=error)

    def _append(self, **fields: Any) -> None:
        entry = {"version": VERSION, **fields}
        self._log.append("", msgpack.packb(entry), {})
        self.entries.append(entry)


class Upload:
    """A job's documents as they arrive, piece by piece."""

    def __init__(self, pool: StorePool, job: JobKey) -> None:
        self._log: SessionLog = pool.open_log(job.tenant + _INPUTS, job.id)
        self._pieces = sum(1 for _ in self._log.read())
        self.touched = time.monotonic()

    def add(self, number: int, document: int, piece: str) -> None:
        """A piece that has already arrived is ignored."""
        if number > self._pieces:
            raise StoreError(f"piece {number} of an upload came before piece {self._pieces}: submit the job again")
        if number == self._pieces:
            self._log.append(str(document), piece.encode(), {})
            self._pieces += 1
        self.touched = time.monotonic()


def documents(pool: StorePool, job: JobKey, described: Sequence[Document]) -> list[Addition]:
    """Logs are shipped one by one, so a job that came from an object store may lack some of its text."""
    texts = []
    if survey.has_log(pool.members, LogName(tenant=job.tenant + _INPUTS, name=job.id)):
        entries = survey.read_log(pool.members, job.tenant + _INPUTS, job.id)
        for _, pieces in itertools.groupby(entries, lambda entry: entry.request_id):
            texts.append(b"".join(piece.payload for piece in pieces).decode())
    pairs = list(zip(described, texts, strict=False))
    if len(texts) != len(described) or any(each.characters not in (None, len(text)) for each, text in pairs):
        raise StoreError("the job's documents were lost with the disks, before they were shipped: submit it again")
    return [each.with_text(text) for each, text in pairs]


def discard_documents(pool: StorePool, job: JobKey) -> None:
    log = pool.open_log(job.tenant + _INPUTS, job.id)
    log.delete()
    log.erase(())


def erase_unreadable(pool: StorePool, job: JobKey) -> None:
    pool.erase_log(job.tenant + _JOBS, job.id)


def is_record(log: LogName) -> bool:
    return log.tenant.endswith(_JOBS)


def stored_ids(pool: StorePool) -> tuple[list[JobKey], list[JobKey]]:
    """Returns the keys of all jobs, and of the jobs whose documents are still stored."""
    logs = [header.log for header in survey.live_logs(pool.members)]
    jobs, inputs = (
        [JobKey(log.tenant.removesuffix(kind), log.name) for log in logs if log.tenant.endswith(kind)]
        for kind in (_JOBS, _INPUTS)
    )
    return jobs, inputs


def status(pool: StorePool, job: JobKey) -> tuple[JobStatus, str]:
    """Returns the job's status and the name of its session."""
    entries = _peek(pool, job)
    return _status(entries), entries[0]["spec"]["session"]["name"]


def results(pool: StorePool, job: JobKey) -> list[dict[str, Any]]:
    return [entry["result"] for entry in _peek(pool, job) if "result" in entry]


def _peek(pool: StorePool, job: JobKey) -> list[dict[str, Any]]:
    return _decoded(entry.payload for entry in survey.read_log(pool.members, job.tenant + _JOBS, job.id))


def _decoded(payloads: Iterable[bytes]) -> list[dict[str, Any]]:
    entries = [msgpack.unpackb(payload) for payload in payloads]
    if any(entry["version"] != VERSION for entry in entries):
        raise StoreError(f"a job was stored in a format newer than {VERSION}: upgrade evoke-dist")
    return entries


def _status(entries: list[dict[str, Any]]) -> JobStatus:
    spec, last = entries[0]["spec"], entries[-1]
    return JobStatus(
        id=spec["id"],
        name=spec["name"],
        state=last.get("state", "queued"),
        submitted=entries[0]["submitted"],
        documents=len(spec["documents"]),
        questions=len(spec["questions"]),
        documents_read=sum("read" in entry for entry in entries),
        answers=sum("result" in entry for entry in entries),
        error=last.get("error"),
    )
