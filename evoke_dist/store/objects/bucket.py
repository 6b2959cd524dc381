"""One prefix of S3, GCS, Azure or a folder. Only this file imports obstore."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from obstore import exceptions, store

from evoke_client.errors import UnavailableError
from evoke_dist.store.objects import synced_files
from evoke_dist.telemetry.counters import Counters

QUICK_SECONDS = 5.0
BULK_SECONDS = 120.0
_FOLDER_SCHEME = "file://"
_PRIVATE = 0o700
_CAUSE_CHARACTERS = 400
_PAGE_OBJECTS = 1000  # of a listing
_SHARED_GAP_BYTES = 1 << 20

REQUESTS = Counters()  # of this process, without obstore's own retries: `object_requests/`, and a path's first folder


class ObjectStoreError(UnavailableError):
    """The object store is absent, slow, full or refuses the credentials."""


class Bucket:
    """Every method raises ObjectStoreError if it fails. Credentials come from the environment or the machine's role."""

    def __init__(self, url: str, timeout_seconds: float = BULK_SECONDS) -> None:
        self.url = url
        self._timeout = timedelta(seconds=timeout_seconds)
        self._folder = Path(url.removeprefix(_FOLDER_SCHEME)) if url.startswith(_FOLDER_SCHEME) else None

    def put(self, path: str, content: bytes) -> None:
        with self._translating_errors():
            self._write(path, content, replaces=True)

    def create(self, path: str, content: bytes) -> bool:
        """Returns False if the object exists. Of several writers at once, only one succeeds."""
        with self._translating_errors(), contextlib.suppress(exceptions.AlreadyExistsError, FileExistsError):
            self._write(path, content, replaces=False)
            return True
        return False

    def get(self, path: str) -> bytes:
        _count(path)
        with self._translating_errors():
            return bytes(self._store.get(path).bytes())

    def get_start(self, path: str, most_bytes: int) -> bytes:
        _count(path)
        with self._translating_errors():
            return bytes(self._store.get_range(path, start=0, length=most_bytes))

    def get_ranges(self, path: str, starts: Sequence[int], sizes_bytes: Sequence[int]) -> list[memoryview]:
        """Ranges that lie close together share a request."""
        pairs = itertools.pairwise(sorted(zip(starts, sizes_bytes, strict=True)))
        _count(path, 1 + sum(later - start - size > _SHARED_GAP_BYTES for (start, size), (later, _) in pairs))
        with self._translating_errors():
            found = self._store.get_ranges(path, starts=starts, lengths=sizes_bytes, coalesce=_SHARED_GAP_BYTES)
        return [memoryview(each) for each in found]

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the bytes of each object under the folder, by path."""
        _count(folder)
        with self._translating_errors():
            pages = list(self._store.list(folder, chunk_size=_PAGE_OBJECTS))
        _count(folder, len(pages[1:]))
        return {each["path"]: each["size"] for page in pages for each in page}

    def delete(self, path: str) -> None:
        _count(path)
        with self._translating_errors(), contextlib.suppress(FileNotFoundError):
            if self._folder:
                synced_files.delete(self._folder / path)
            else:
                self._store.delete(path)

    def remove_unfinished_writes(self) -> None:
        if self._folder:
            with self._translating_errors():
                synced_files.remove_drafts(self._folder)

    def _write(self, path: str, content: bytes, replaces: bool) -> None:
        _count(path)
        if self._folder:
            synced_files.make_folder(self._folder, _PRIVATE)
            synced_files.write(self._folder / path, content, replaces)
        else:
            self._store.put(path, content, mode="overwrite" if replaces else "create", use_multipart=False)

    @functools.cached_property
    def _store(self) -> store.ObjectStore:
        if self._folder:
            synced_files.make_folder(self._folder, _PRIVATE)
            return store.LocalStore(self._folder)
        return store.from_url(
            self.url,
            client_options={"timeout": self._timeout, "allow_http": True},  # only an endpoint that is set can be http
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=2)},
        )

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            cause = " ".join(str(error).partition("Debug source")[0].split())
            raise ObjectStoreError(f"the object store {self.url} failed: {cause[:_CAUSE_CHARACTERS]}") from None


def _count(path: str, requests: int = 1) -> None:
    REQUESTS.add(f"object_requests/{path.partition('/')[0]}", requests)


@functools.cache
def shared(url: str, timeout_seconds: float = BULK_SECONDS) -> Bucket:
    """A process keeps its connections to an object store."""
    return Bucket(url, timeout_seconds)
