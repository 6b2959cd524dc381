"""A job as it is submitted, and as it is reported."""

from dataclasses import dataclass
from typing import Any, Literal

from evoke_client.api.requests import Addition, Question, SessionOptions

State = Literal["queued", "running", "done", "failed", "cancelled"]


@dataclass(frozen=True)
class Document:
    """Its text travels, and is kept, apart from the job."""

    name: str | None
    pinned: bool
    priority: float
    characters: int | None = None  # so that a text of which a part was lost is not read

    def with_text(self, text: str) -> Addition:
        return Addition(text, self.name, self.pinned, self.priority)


@dataclass(frozen=True)
class JobSpec:
    id: str
    name: str | None
    session: SessionOptions
    keeps_session: bool
    documents: tuple[Document, ...]
    questions: tuple[Question, ...]

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "JobSpec":
        """The reverse of `dataclasses.asdict`."""
        return JobSpec(
            fields["id"],
            fields["name"],
            SessionOptions(**fields["session"]),
            fields["keeps_session"],
            tuple(Document(**document) for document in fields["documents"]),
            tuple(Question(**_with_tuples(question)) for question in fields["questions"]),
        )


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str | None
    state: State
    submitted: float  # seconds since 1970
    documents: int
    questions: int
    documents_read: int = 0
    answers: int = 0
    share_of_document: float = 0.0  # how much of the one being read is done
    error: str | None = None

    @property
    def share_done(self) -> float:
        steps = self.documents_read + self.share_of_document + self.answers
        return 1.0 if self.ended else steps / (self.documents + self.questions)

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {name: frozen(value) for name, value in fields.items()}
