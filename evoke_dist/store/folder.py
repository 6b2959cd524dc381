"""A store's data folder: its format version, its identity, and the lock that keeps it to one owner."""

import contextlib
import dataclasses
import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evoke_dist.errors import FolderInUseError, StoreError

FORMAT = 1
_MEMBERSHIP = "membership.json"


@dataclass(frozen=True)
class Membership:
    """Which stores may hold logs. Every store keeps a copy, so that a new router can tell who is missing."""

    version: int = 0
    stores: tuple[str, ...] = ()
    log_copies: int = 1
    draining: tuple[str, ...] = ()  # these are to hold nothing, and their nodes' engines to serve nothing


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / "store.json"
        try:
            self._read_id()  # a newer format is refused before anything is touched
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "owner.lock").open("a")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                raise FolderInUseError(f"the data folder {path} is in use by another store") from None
            self.store_id = self._read_id() or self._create()
        except OSError as error:
            raise StoreError(f"cannot use the data folder {path}: {error.strerror}") from None

    @property
    def was_left_in_use(self) -> bool:
        """Whether its last owner died."""
        return os.fstat(self._lock.fileno()).st_size > 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._lock.truncate(1)  # which even a full disk allows
        yield
        self._lock.truncate(0)

    def subfolder(self, name: str) -> Path:
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    def membership(self) -> Membership:
        if not (path := self.path / _MEMBERSHIP).exists():
            return Membership()
        try:
            kept = json.loads(path.read_bytes())
            return Membership(
                kept["version"], tuple(kept["stores"]), kept["log_copies"], tuple(kept.get("draining", ()))
            )
        except (OSError, ValueError, KeyError, TypeError):
            raise StoreError(
                f"{path} is damaged: copy another store's over it, or delete it if there is none"
            ) from None

    def keep_membership(self, membership: Membership) -> None:
        self._write(_MEMBERSHIP, json.dumps(dataclasses.asdict(membership)).encode())

    def renew_id(self) -> None:
        self.store_id = self._create()

    def close(self) -> None:
        self._lock.close()

    def _write(self, name: str, content: bytes) -> None:
        """Replaces a small file durably, and all at once."""
        draft = self.path / f"{name}.new"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)
        sync_names(self.path)

    def _read_id(self) -> str | None:
        if not self._manifest.exists():
            return None
        try:
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["format"] != FORMAT:
                raise StoreError(
                    f"the data folder {self.path} has format {manifest['format']}, and this release reads {FORMAT}: "
                    "upgrade evoke-dist"
                )
            return str(manifest["store_id"])
        except (ValueError, KeyError, TypeError):
            raise StoreError(f"{self._manifest} is damaged, or is not EVOKE's: use another data folder") from None

    def _create(self) -> str:
        store_id = uuid.uuid4().hex
        self._write(self._manifest.name, json.dumps({"format": FORMAT, "store_id": store_id}).encode())
        return store_id


def sync_names(folder: Path) -> None:
    """Makes it durable that files were made or renamed in it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
