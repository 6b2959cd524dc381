"""A job's documents, and following a job."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evoke_client.api import calls
from evoke_client.api.jobs import JobStatus
from evoke_client.api.requests import Addition
from evoke_client.connection import Connection
from evoke_client.errors import InputError
from evoke_client.files.folders import Reader
from evoke_client.files.reading import path_name

Documents = str | Path | Addition | Mapping[str, str] | Sequence[str | Path | Addition]
OnStatus = Callable[[JobStatus], None]

_PIECE_CHARACTERS = 1 << 20
_POLL_SECONDS = 0.25


class AsyncJob:
    """A job belongs to the service: it goes on after this client has gone."""

    def __init__(self, connection: Connection, id: str) -> None:
        self.id = id
        self._connection = connection

    async def status(self) -> JobStatus:
        (status,) = await self._connection.transport.run(calls.ListJobs(await self._tenant(), [self.id]))
        return status

    async def wait(self, timeout: float | None = None, progress: OnStatus | None = None) -> JobStatus:
        """Returns once the job is done, has failed or was cancelled. Raises TimeoutError after `timeout` seconds."""
        started = time.monotonic()
        while not (status := await self.status()).ended:
            if progress:
                progress(status)
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"job {self.id} is still {status.state} after {timeout:g} s")
            await asyncio.sleep(_POLL_SECONDS)
        return status

    async def results(self) -> list[dict[str, Any]]:
        """The answers so far, each as `evoke ask --json` prints it."""
        return await self._connection.transport.run(calls.ReadResults(await self._tenant(), self.id))

    async def cancel(self) -> None:
        """Stops the job, and keeps the answers that it already has."""
        await self._connection.transport.run(calls.CancelJob(await self._tenant(), self.id))

    async def delete(self) -> None:
        """Cancels the job, and erases it with its answers."""
        await self._connection.transport.run(calls.DeleteJob(await self._tenant(), self.id))

    async def _tenant(self) -> str:
        return (await self._connection.profile()).tenant


def additions(documents: Documents, reader: Reader) -> list[Addition]:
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
            contents = reader.read(each)
            contents.check_not_empty()
            added += [Addition(text, path_name(path)) for path, text in contents.texts.items()]
        else:
            added.append(each if isinstance(each, Addition) else Addition(each))
    return added


def uploads(tenant: str, id: str, documents: Sequence[Addition]) -> Iterator[calls.UploadPiece]:
    pieces = (
        (index, document.text[start : start + _PIECE_CHARACTERS])
        for index, document in enumerate(documents)
        for start in range(0, len(document.text), _PIECE_CHARACTERS)
    )
    for number, (index, text) in enumerate(pieces):
        yield calls.UploadPiece(tenant, id, number, index, text)
