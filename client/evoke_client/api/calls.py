"""Everything that a client can ask of a service. A call is a frozen value, and the same value crosses Ray or HTTP."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from evoke_client.api.jobs import JobSpec, JobStatus
from evoke_client.api.requests import (
    Addition,
    Question,
    RawPrompt,
    SessionOptions,
    SourceFile,
    check_name,
    check_tenant,
    check_text,
)
from evoke_client.api.results import Added, CountedReply, Reply, ServiceInfo, SessionInfo
from evoke_client.errors import InputError

T = TypeVar("T")


class Call(Generic[T]):
    """A call whose result is a T."""


@dataclass(frozen=True)
class EngineCall(Call[T]):
    """An engine runs it. The session's name and tenant choose which."""

    options: SessionOptions
    closes_session: ClassVar[bool] = False  # the session's next call may go to any engine

    @property
    def prefix(self) -> bytes | None:
        """A digest of how its prompt begins. A new session goes to the engine that saw it last, unless that is busy."""
        return None


class Open(EngineCall[SessionInfo]):
    """Creates or resumes a session, and applies the options that are not None."""


class Describe(EngineCall[SessionInfo]):
    pass


class ListFiles(EngineCall[dict[str, SourceFile]]):
    """Where each source was read from, by name."""


@dataclass(frozen=True)
class Add(EngineCall[Added]):
    addition: Addition


@dataclass(frozen=True)
class _SourceCall(EngineCall[T]):
    source: str

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise InputError(f"the source's name must be a str, not {type(self.source).__name__}")


class Remove(_SourceCall[None]):
    pass


class Recall(_SourceCall[None]):
    pass


@dataclass(frozen=True)
class Prefetch(EngineCall[None]):
    text_or_name: str

    def __post_init__(self) -> None:
        check_text(self.text_or_name, "the hint")


@dataclass(frozen=True)
class Ask(EngineCall[Reply]):
    question: Question


@dataclass(frozen=True)
class Complete(EngineCall[CountedReply]):
    """Continues a raw prompt. It creates no session."""

    question: Question
    raw: RawPrompt = field(default_factory=RawPrompt)

    def __post_init__(self) -> None:
        if self.question.reply_start or self.question.sources or self.question.scope != "recall":
            raise InputError("reply_start, sources and scope need a session, and a raw prompt has none")
        if self.question.remember:
            raise InputError("a raw prompt has no session to be remembered in: set remember to false")


class Release(EngineCall[None]):
    """Takes a session out of the hot tier and out of memory. Its next call opens it again."""

    closes_session = True


@dataclass(frozen=True)
class Delete(EngineCall[None]):
    keeps_kv: bool = False  # as a cache
    closes_session = True


@dataclass(frozen=True)
class TenantCall(Call[T]):
    """The router runs it, and it is safe to repeat."""

    tenant: str

    def __post_init__(self) -> None:
        check_tenant(self.tenant)


class DescribeService(TenantCall[ServiceInfo]):
    pass


class ListSessions(TenantCall[list[str]]):
    pass


@dataclass(frozen=True)
class HasSession(TenantCall[bool]):
    name: str

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name(self.name, "the session's name")


@dataclass(frozen=True)
class CheckPolicy(TenantCall[None]):
    """Lets a job be refused before its documents are uploaded."""

    policy: str


@dataclass(frozen=True)
class ListJobs(TenantCall[list[JobStatus]]):
    ids: list[str] | None = None  # None is all, in order of submission


@dataclass(frozen=True)
class _JobCall(TenantCall[T]):
    id: str

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name(self.id, "the job's id")


@dataclass(frozen=True)
class UploadPiece(_JobCall[None]):
    number: int  # among the pieces of all the job's documents
    document: int
    text: str

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text(f"{self.text}.", "a piece of a document")  # a piece may be all white space


@dataclass(frozen=True)
class SubmitJob(TenantCall[None]):
    """Comes after the last `UploadPiece`."""

    spec: JobSpec

    def __post_init__(self) -> None:
        check_name(self.spec.id, "the job's id")
        if self.spec.name is not None:
            check_name(self.spec.name, "the job's name")
        if self.spec.session.tenant != self.tenant:
            raise InputError("a job and its session must belong to one tenant")
        if not self.spec.questions and not (self.spec.documents and self.spec.keeps_session):
            raise InputError("a job needs questions, or documents and a session to keep them in")


class ReadResults(_JobCall[list[dict[str, Any]]]):
    pass


class CancelJob(_JobCall[None]):
    pass


class DeleteJob(_JobCall[None]):
    pass


_ENGINE_CALLS = (Open, Describe, ListFiles, Add, Remove, Recall, Prefetch, Ask, Complete, Release, Delete)
_TENANT_CALLS = (DescribeService, ListSessions, HasSession, CheckPolicy)
_JOB_CALLS = (ListJobs, UploadPiece, SubmitJob, ReadResults, CancelJob, DeleteJob)
BY_NAME: dict[str, type[EngineCall[Any] | TenantCall[Any]]] = {
    kind.__name__: kind for kind in (*_ENGINE_CALLS, *_TENANT_CALLS, *_JOB_CALLS)
}
