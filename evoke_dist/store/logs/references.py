"""Tells whether any of a store's logs refers to a block, without reading every log for each question."""

import itertools
import threading
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from evoke_client.errors import DamagedError
from evoke_dist.store.logs.local import LocalLogs
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

Marks = NDArray[np.uint64]  # the last 8 bytes of keys; a collision only keeps a block that could have gone
_Version = tuple[bytes, int, int]  # a log's id, epoch and length


class ReferenceIndex:
    """It keeps 8 bytes for each block of each log, and reads a log again only when it has changed."""

    def __init__(self, logs: LocalLogs) -> None:
        self._logs = logs
        self._lock = threading.Lock()
        self._marks: dict[str, dict[_Version, Marks]] = {}  # by tenant

    def used_by_others(self, log: pb.LogName, keys: Sequence[bytes]) -> list[bytes]:
        """Only the tenant's own logs are searched, because tenants share no blocks. A job counts for its tenant."""
        tenant = log.tenant.partition("/")[0]
        own_id = log_id(log)
        current: dict[_Version, Marks] = {}
        with self._lock:
            known = self._marks.get(tenant, {})
            for header in self._logs.live_headers(tenant):
                version = header.id, header.epoch, header.length
                if version in known:
                    current[version] = known[version]
                elif header.id != own_id:
                    current[version] = self._read(header.log)
            self._marks[tenant] = current
        others = np.concatenate([marks_of(()), *(marks for (id, _, _), marks in current.items() if id != own_id)])
        asked = marks_of(keys)
        used = others[is_among(others, np.sort(asked))]
        return list(itertools.compress(keys, is_among(asked, np.unique(used))))

    def _read(self, log: pb.LogName) -> Marks:
        try:
            return marks_of(self._logs.references(log))
        except DamagedError:  # its other replica answers for it
            return marks_of(())


def marks_of(keys: Iterable[bytes]) -> Marks:
    return np.frombuffer(b"".join(key[-8:].ljust(8) for key in keys), np.uint64)


def is_among(marks: Marks, ascending: Marks) -> NDArray[np.bool_]:
    return ascending.searchsorted(marks, "right") > ascending.searchsorted(marks)
