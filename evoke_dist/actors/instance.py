"""Lets a second command find the service that owns a data folder. The service keeps a private file there locked."""

import dataclasses
import fcntl
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

_FILE = "instance.json"


@dataclass(frozen=True)
class Instance:
    inspection_address: str
    secret: str = field(repr=False)
    ray_address: str
    ray_variables: dict[str, str] = field(repr=False)  # that a process needs in order to join that Ray
    namespace: str


class Announcement:
    def __init__(self, folder: Path, instance: Instance) -> None:
        self._path, draft = folder / _FILE, folder / f"{_FILE}.new"
        draft.unlink(missing_ok=True)
        self._file = open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0)  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(json.dumps(dataclasses.asdict(instance)).encode())
        draft.replace(self._path)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def find(folder: Path) -> Instance | None:
    """Returns None if there is no file, or if it is not locked, which means that its service has died."""
    try:
        with (folder / _FILE).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return Instance(**json.load(file))
    except (OSError, ValueError, TypeError):
        pass
    return None
