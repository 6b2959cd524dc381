"""Brings back the logs that only the object store has. One that is opened meanwhile is fetched by its opener."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from evoke_client.errors import DamagedError, EvokeError, UnavailableError
from evoke_dist.store import survey
from evoke_dist.store.members import Members
from evoke_dist.store.objects import segments
from evoke_dist.store.objects.bucket import Bucket
from evoke_dist.store.shipping.logs import LogShipper
from evoke_dist.telemetry import journal
from evoke_dist.transport import store_pb2 as pb

_READS_AT_ONCE = 16
_LOGS_PER_STEP = 256


class Recovery:
    """One thread calls `step`, and any may ask for the names."""

    def __init__(self, members: Members, bucket: Bucket, logs: LogShipper) -> None:
        self._members = members
        self._bucket = bucket
        self._logs = logs
        self._names: dict[bytes, pb.LogName] = {}  # of the missing logs, by id
        self._naming = threading.Lock()
        self._failed: set[bytes] = set()
        self._damaged: set[bytes] = set()
        self._recovered = 0

    def missing_names(self) -> list[pb.LogName]:
        """It reads those that it does not know yet. A log whose name is damaged is left out."""
        missing = self._logs.missing.copy()
        with self._naming, contextlib.suppress(DamagedError):
            self._for_each(missing - self._names.copy().keys() - self._damaged, self._read_name)
        return [name for id, name in self._names.copy().items() if id in missing]

    def awaits(self, is_wanted: Callable[[pb.LogName], bool]) -> bool:
        """Whether such a log is still to come."""
        damaged = [self._names.get(id) for id in self._damaged.copy()]
        return any(is_wanted(name) and name not in damaged for name in self.missing_names())

    def step(self) -> bool:
        """Returns whether more logs are missing. Jobs come first, because they are listed only from the pool."""
        missing = self._logs.missing
        self._damaged &= missing
        self.missing_names()
        ids = sorted(missing.copy(), key=lambda id: (id in self._failed, "/" not in self._name(id).tenant))
        self._for_each(ids[:_LOGS_PER_STEP], self._recover)
        if self._recovered and not missing:
            journal.log_event("recovered", f"{self._recovered:,} logs were brought back from the object store")
            self._recovered = 0
        return bool(missing)

    def _name(self, id: bytes) -> pb.LogName:
        return self._names.get(id, pb.LogName())

    def _read_name(self, id: bytes) -> None:
        if chain := segments.chain_of(self._logs.segments.get(id, [])):
            self._names[id] = segments.read_name(self._bucket, chain[0])

    def _recover(self, id: bytes) -> None:
        if not self._members.roster.is_recovering:
            raise UnavailableError("the engines have yet to hear that logs are missing")
        survey.recover(self._members, pb.LogName(id=id))
        self._logs.missing.discard(id)
        self._names.pop(id, None)
        self._failed.discard(id)
        self._recovered += 1

    def _for_each(self, ids: Iterable[bytes], action: Callable[[bytes], None]) -> None:
        def attempt(id: bytes) -> EvokeError | None:
            try:
                action(id)
            except EvokeError as error:
                self._failed.add(id)
                if isinstance(error, DamagedError):
                    self._damaged.add(id)
                return error
            return None

        with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
            errors = list(filter(None, threads.map(attempt, ids)))
        if errors:
            raise min(errors, key=lambda error: isinstance(error, DamagedError))
