"""Submitting a job, and following it."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evoke_dist.actors.service import Service
from evoke_dist.api.requests import DEFAULT_TENANT, Addition
from evoke_dist.documents.files import path_name
from evoke_dist.documents.folders import Reader
from evoke_dist.errors import InputError
from evoke_dist.jobs.records import JobKey
from evoke_dist.jobs.spec import JobSpec, JobStatus

Documents = str | Path | Addition | Mapping[str, str] | Sequence[str | Path | Addition]

_PIECE_CHARACTERS = 1 << 20
_POLL_SECONDS = 0.25
_log = logging.getLogger(__name__)


class Job:
    """A job belongs to the service: it goes on after this client has gone."""

    def __init__(self, service: Callable[[], Service], id: str, tenant: str = DEFAULT_TENANT) -> None:
        self.id, self._key = id, JobKey(tenant, id)
        self._service = service

    def status(self) -> JobStatus:
        return self._service().job_statuses(self._key.tenant, [self.id])[0]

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
        return self._service().job_results(self._key)

    def cancel(self) -> None:
        """Stops the job, and keeps the answers that it already has."""
        self._service().cancel_job(self._key)

    def delete(self) -> None:
        """Cancels the job, and erases it with its answers."""
        self._service().delete_job(self._key)


def additions(documents: Documents, follow_links: bool = False) -> list[Addition]:
    """A str is a text and a Path a file or a folder; a mapping gives texts by name."""
    if isinstance(documents, Mapping):
        return [Addition(text, name) for name, text in documents.items()]
    if isinstance(documents, str | Path | Addition):
        documents = [documents]
    if not isinstance(documents, Sequence):
        raise InputError(
            f"documents must be texts, paths or a mapping of names to texts, not {type(documents).__name__}"
        )
    added = []
    for each in documents:
        if isinstance(each, Path):
            (contents := Reader(_log.warning, follow_links=follow_links).read(each)).check_not_empty()
            added += [Addition(text, path_name(path)) for path, text in contents.texts.items()]
        else:
            added.append(each if isinstance(each, Addition) else Addition(each))
    return added


def send(service: Service, spec: JobSpec, texts: list[str]) -> None:
    """Uploads the documents in pieces, then submits the job."""
    pieces = (
        (index, text[start : start + _PIECE_CHARACTERS])
        for index, text in enumerate(texts)
        for start in range(0, len(text), _PIECE_CHARACTERS)
    )
    for number, (index, piece) in enumerate(pieces):
        service.upload_job_piece(JobKey(spec.session.tenant, spec.id), number, index, piece)
    service.submit_job(spec)
