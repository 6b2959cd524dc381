"""One pool at a time owns a prefix. It takes the next term by a conditional write, and then renews its record."""

import dataclasses
import json
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from evoke_client.errors import DamagedError, StoreError
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError

RENEW_SECONDS = 3.0
_VALID_SECONDS = 10.0  # an owner writes only this long after it last saw that it had no successor
_EXPIRY_SECONDS = 15.0
_CLOCK_ERROR_SECONDS = 600.0  # a record that is older than this by the local clock is not watched first
_VERSION_MARGIN = 1000  # the last owner's membership may have gone on after its last record
_FORMAT = 1
_PATH = re.compile(r"owners/(\d+)")


@dataclass(frozen=True)
class Record:
    """The field names are part of the stored format."""

    format: int = _FORMAT
    stores: tuple[str, ...] = ()  # a pool that has one of these is the same pool
    membership_version: int = 0
    first_version: int = 0  # the pool's membership starts here, above that of every earlier owner
    written_at: float = 0.0
    lag_seconds: float = 0.0  # of the logs, when the pool last had enough of its stores
    is_released: bool = False
    is_complete: bool = False  # it was released with nothing left to ship


class Ownership:
    """One thread at a time may call `acquire` or `renew`."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.term = 0  # until it is acquired
        self.record = Record()
        self.previous = Record()  # the last record before this term
        self.is_superseded = False
        self._valid_until = 0.0
        self._watched: Record | None = None
        self._watched_since = 0.0
        self._rival_lives = False

    def acquire(self, stores: Collection[str], membership_version: int, has_logs: Callable[[], bool]) -> bool:
        """Returns False while another pool's record may yet expire. Raises StoreError if this pool may not own it."""
        last_term = max(self._terms(), default=0)
        previous = self._read(last_term) if last_term else Record(stores=tuple(stores))
        first_version = previous.first_version
        if set(stores).isdisjoint(previous.stores):
            if has_logs():
                raise StoreError(
                    f"the object store {self._bucket.url} belongs to another service than the sessions in this data "
                    "folder: use an empty data folder to open its sessions, or another object_store to keep these"
                )
            if not self._has_ended(previous):
                return False
            first_version = max(previous.membership_version, first_version, membership_version) + _VERSION_MARGIN
        record = Record(_FORMAT, tuple(stores), membership_version, first_version, time.time(), previous.lag_seconds)
        asked_at = time.monotonic()
        if not self._bucket.create(f"owners/{last_term + 1}", _encode(record)):
            return False
        *earlier, newest = sorted(self._terms())
        if newest != last_term + 1:  # that term had ended already, and its record was deleted
            return False
        for term in earlier:
            self._bucket.delete(f"owners/{term}")
        self._bucket.remove_unfinished_writes()
        self.record = record
        self.previous = previous
        self._valid_until = asked_at + _VALID_SECONDS
        self.term = newest
        return True

    def renew(self, record: Record) -> None:
        asked_at = time.monotonic()
        if max(self._terms(), default=0) > self.term:
            self.is_superseded = True
        if self.is_superseded:
            raise self.superseded_error()
        self._valid_until = asked_at + _VALID_SECONDS  # before the write, so that a full store can still be erased from
        self.record = dataclasses.replace(record, written_at=time.time())
        self._bucket.put(f"owners/{self.term}", _encode(self.record))

    def check(self) -> None:
        """Call it before each write or delete."""
        if self.is_superseded:
            raise self.superseded_error()
        if time.monotonic() > self._valid_until:
            raise ObjectStoreError(f"the object store {self._bucket.url} has not answered for {_VALID_SECONDS:g} s")

    def superseded_error(self) -> StoreError:
        return StoreError(f"another service has taken over the object store {self._bucket.url}: stop this one")

    def _has_ended(self, record: Record) -> bool:
        if record.is_released or time.time() - record.written_at > _CLOCK_ERROR_SECONDS:
            return True
        if record != self._watched:
            self._rival_lives = self._watched is not None
            self._watched = record
            self._watched_since = time.monotonic()
        if time.monotonic() - self._watched_since > _EXPIRY_SECONDS:
            return True
        if self._rival_lives:
            raise StoreError(f"the object store {self._bucket.url} is in use by another EVOKE: stop it, or use another")
        return False

    def _terms(self) -> list[int]:
        return [int(match[1]) for match in map(_PATH.fullmatch, self._bucket.sizes("owners")) if match]

    def _read(self, term: int) -> Record:
        try:
            fields = json.loads(self._bucket.get(f"owners/{term}"))
            if fields["format"] > _FORMAT:
                raise StoreError(f"the object store {self._bucket.url} has a newer format: upgrade evoke-dist")
            return Record(**fields | {"stores": tuple(fields["stores"])})
        except (ValueError, TypeError, KeyError):
            raise DamagedError(f"owners/{term} in the object store {self._bucket.url} is damaged") from None


def _encode(record: Record) -> bytes:
    return json.dumps(dataclasses.asdict(record)).encode()
