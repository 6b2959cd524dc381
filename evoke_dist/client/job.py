"""Submitting a job, and following it."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evoke_dist.actors.service import Service
from evoke_dist.errors import InputError
from evoke_dist.files import read_text
from evoke_dist.jobs.spec import JobSpec, JobStatus
from evoke_dist.requests import Addition

Documents = str | Path | Addition | Mapping[str, str] | Sequence[str | Path | Addition]

_PIECE_CHARACTERS = 1 << 20
_POLL_SECONDS = 0.25


class Job:
    """A job belongs to the service: it goes on after this client has gone."""

    def __init__(self, service: Callable[[], Service], id: str) -> None:
        self.id = id
        self._service = service

    def status(self) -> JobStatus:
        status: JobStatus = self._ask("statuses", [self.id])[0]
        return status

    def wait(self, timeout: float | None = None, progress: Callable[[JobStatus], None] | None = None) -> JobStatus:
        """Returns once the job is done, has failed or was cancelled. Raises TimeoutError after `timeout` seconds."""
        started = time.monotonic()
        while not (status := self.status()).ended:
            if progress:
                progress(status)
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"job {self.id} is still {status.state} after {timeout:g} s")
            time.sleep(_POLL_SECONDS)
        return status

    def results(self) -> list[dict[str, Any]]:
        """The answers so far, each as `evoke ask --json` prints it."""
        return list(self._ask("results", self.id))

    def cancel(self) -> None:
        """Answers that the job already has are kept."""
        self._ask("cancel", self.id)

    def delete(self) -> None:
        """Cancels the job, and erases it with its answers."""
        self._ask("delete", self.id)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._service().ask_router("jobs", method, *arguments)


def additions(documents: Documents) -> list[Addition]:
    """A str is a text and a Path a file; a mapping gives texts by name."""
    if isinstance(documents, Mapping):
        return [Addition(text, name) for name, text in documents.items()]
    if isinstance(documents, str | Path | Addition):
        documents = [documents]
    if not isinstance(documents, Sequence):
        raise InputError(
            f"documents must be texts, paths or a mapping of names to texts, not {type(documents).__name__}"
        )
    return [
        each
        if isinstance(each, Addition)
        else Addition(read_text(each), str(each))
        if isinstance(each, Path)
        else Addition(each)
        for each in documents
    ]


def send(service: Service, spec: JobSpec, texts: list[str]) -> None:
    """The job exists only once all its pieces have arrived."""
    pieces = (
        (index, text[start : start + _PIECE_CHARACTERS])
        for index, text in enumerate(texts)
        for start in range(0, len(text), _PIECE_CHARACTERS)
    )
    for number, (index, piece) in enumerate(pieces):
        service.ask_router("jobs", "upload", spec.id, number, index, piece)
    service.ask_router("jobs", "submit", spec)
