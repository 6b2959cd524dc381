"""One prefix of S3, GCS, Azure or a folder. Only this file imports obstore."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from obstore import exceptions, store

from evoke_client.errors import UnavailableError

QUICK_SECONDS = 5.0
BULK_SECONDS = 120.0
_FOLDER_SCHEME = "file://"
_CAUSE_CHARACTERS = 400


class ObjectStoreError(UnavailableError):
    """The object store is absent, slow, full or refuses the credentials."""


class Bucket:
    """Every method raises ObjectStoreError if it fails. Credentials come from the environment or the machine's role."""

    def __init__(self, url: str, timeout_seconds: float = BULK_SECONDS) -> None:
        self.url = url
        self._timeout = timedelta(seconds=timeout_seconds)

    def put(self, path: str, content: bytes) -> None:
        with self._translating_errors():
            self._store.put(path, content, use_multipart=False)

    def create(self, path: str, content: bytes) -> bool:
        """Returns False if the object exists. Of several writers at once, only one succeeds."""
        with self._translating_errors(), contextlib.suppress(exceptions.AlreadyExistsError):
            self._store.put(path, content, mode="create")
            return True
        return False

    def get(self, path: str) -> bytes:
        with self._translating_errors():
            return bytes(self._store.get(path).bytes())

    def get_start(self, path: str, most_bytes: int) -> bytes:
        with self._translating_errors():
            return bytes(self._store.get_range(path, start=0, length=most_bytes))

    def get_ranges(self, path: str, starts: Sequence[int], sizes_bytes: Sequence[int]) -> list[memoryview]:
        """Ranges that lie close together share a request."""
        with self._translating_errors():
            return [memoryview(each) for each in self._store.get_ranges(path, starts=starts, lengths=sizes_bytes)]

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the bytes of each object under the folder, by path."""
        with self._translating_errors():
            return {each["path"]: each["size"] for page in self._store.list(folder, chunk_size=1000) for each in page}

    def delete(self, path: str) -> None:
        with self._translating_errors(), contextlib.suppress(FileNotFoundError):
            self._store.delete(path)

    def remove_unfinished_writes(self) -> None:
        """In a folder, a writer that is killed leaves `PATH#NUMBER`, which listings and erasures would miss."""
        if self.url.startswith(_FOLDER_SCHEME):
            with self._translating_errors():
                for kind in ("logs", "blocks"):
                    for path in Path(self.url.removeprefix(_FOLDER_SCHEME)).glob(f"{kind}/*/*#*"):
                        path.unlink(missing_ok=True)

    @functools.cached_property
    def _store(self) -> store.ObjectStore:
        if self.url.startswith(_FOLDER_SCHEME):
            folder = Path(self.url.removeprefix(_FOLDER_SCHEME))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return store.LocalStore(folder, automatic_cleanup=True)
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


@functools.cache
def shared(url: str, timeout_seconds: float = BULK_SECONDS) -> Bucket:
    """A process keeps its connections to an object store."""
    return Bucket(url, timeout_seconds)
