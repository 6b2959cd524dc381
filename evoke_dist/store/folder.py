"""A store's data folder: its format version, the store's id, and the lock that allows only one owner."""

import contextlib
import dataclasses
import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evoke_client.errors import FolderInUseError, StoreError
from evoke_dist.store.interim import Interim
from evoke_dist.store.membership import Membership

FORMAT = 3
_MEMBERSHIP = "membership.json"


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = path / "store.json"
        try:
            self._read_manifest()  # rejects a newer format before anything is written
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (path / "owner.lock").open("a")
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock.close()
                raise FolderInUseError(f"the data folder {path} is in use by another store") from None
            stored_format, self.store_id = self._read_manifest() or (FORMAT, self.assign_new_id())
            if stored_format < FORMAT:  # its data is read as it is; this keeps an older release from opening the folder
                self._write_manifest(self.store_id)
        except OSError as error:
            raise StoreError(f"cannot use the data folder {path}: {error.strerror}") from None

    @property
    def had_unclean_exit(self) -> bool:
        """Whether the previous owner exited without closing the store. The lock file is then not empty."""
        return os.fstat(self._lock.fileno()).st_size > 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._lock.truncate(1)  # unlike a write, this works on a full disk
        yield
        self._lock.truncate(0)

    def load_membership(self) -> Membership:
        if not (path := self.path / _MEMBERSHIP).exists():
            return Membership()
        try:
            saved = json.loads(path.read_bytes())
            lists = {name: tuple(saved.get(name, ())) for name in ("draining", "settled")}
            version, stores = saved["version"], tuple(saved["stores"])
            lost_version = saved.get("lost_version", version if version > 1 else 0)  # format 1 did not record losses
            return Membership(
                version,
                stores,
                saved["log_copies"],
                lists["draining"],
                lists["settled"],
                saved.get("replicas", 1),
                lost_version,
                saved.get("object_store", ""),
                _interim_of(saved.get("interim")),
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise StoreError(f"{path} is damaged: copy it from another store, or delete it if there is none") from None

    def save_membership(self, membership: Membership) -> None:
        self._write_atomically(_MEMBERSHIP, json.dumps(dataclasses.asdict(membership)).encode())

    def assign_new_id(self) -> str:
        self._write_manifest(store_id := uuid.uuid4().hex)
        self.store_id = store_id
        return store_id

    def close(self) -> None:
        self._lock.close()

    def _write_manifest(self, store_id: str) -> None:
        self._write_atomically(self._manifest.name, json.dumps({"format": FORMAT, "store_id": store_id}).encode())

    def _write_atomically(self, name: str, content: bytes) -> None:
        temporary = self.path / f"{name}.new"
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.path / name)
        fsync_folder(self.path)

    def _read_manifest(self) -> tuple[int, str] | None:
        """Returns the format and the store's id."""
        if not self._manifest.exists():
            return None
        try:
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["format"] not in range(1, FORMAT + 1):
                raise StoreError(
                    f"the data folder {self.path} has format {manifest['format']}, and this release reads up to "
                    f"{FORMAT}: upgrade evoke-dist"
                )
            return manifest["format"], str(manifest["store_id"])
        except (ValueError, KeyError, TypeError):
            raise StoreError(f"{self._manifest} is damaged, or is not an EVOKE file: use another data folder") from None


def folder_of_host(shared: Path, host: str) -> Path:
    """A store's folder on a file system that several hosts share. The first host to ask inherits the shared one."""
    if not (own := shared.with_name(f"{shared.name}-{host}")).exists():
        with contextlib.suppress(FileNotFoundError):
            shared.rename(own)
    return own


def _interim_of(saved: dict[str, Any] | None) -> Interim | None:
    if saved is None:
        return None
    return Interim(saved["suffix"], tuple(saved["stores"]), tuple(saved["first_stores"]), saved["log_copies"])


def fsync_folder(folder: Path) -> None:
    """Makes the creation and renaming of files in this folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
