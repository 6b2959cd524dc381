"""Finds blocks in the object store when no store has them. Only the blocks of a process's open logs are looked for."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.objects import bucket, packs
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError

_READS_AT_ONCE = 16
_BACKOFF_SECONDS = 30.0
_log = logging.getLogger(__name__)

_Visit = Callable[[Bucket, packs.Pack, set[BlockKey]], None]


class ShippedBlocks:
    """After a failure, the object store is left alone for a while, and the engine recomputes instead."""

    def __init__(self) -> None:
        self._logs: weakref.WeakValueDictionary[bytes, ReplicatedLog] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._skip_until = 0.0

    def watch(self, log: ReplicatedLog) -> None:
        with self._lock:
            self._logs[log.id] = log

    def has(self, url: str, keys: Sequence[BlockKey]) -> set[BlockKey]:
        found: set[BlockKey] = set()
        self._visit(url, keys, lambda source, pack, own: found.update(own & packs.index_of(source, pack).keys()))
        return found

    def get(self, url: str, keys: Sequence[BlockKey], keep: Callable[[dict[BlockKey, memoryview]], None]) -> None:
        """Calls `keep` with each pack's blocks, from other threads, and never after returning."""

        def read(source: Bucket, pack: packs.Pack, own: set[BlockKey]) -> None:
            if blocks := packs.read(source, pack, own):
                keep(blocks)

        self._visit(url, keys, read)

    def _visit(self, url: str, keys: Sequence[BlockKey], visit: _Visit) -> None:
        if not keys or time.monotonic() < self._skip_until:
            return
        with self._lock:
            logs = list(self._logs.values())
        source = bucket.shared(url, bucket.QUICK_SECONDS)
        left = set(keys)

        def attempt(pack: packs.Pack, own: set[BlockKey]) -> set[BlockKey]:
            if time.monotonic() < self._skip_until:
                return set()
            try:
                visit(source, pack, own)
                return own & packs.index_of(source, pack).keys()
            except ObjectStoreError as error:
                self._back_off(error)
                return set()

        for log in logs:
            own = log.referenced_among(left)
            if not own or time.monotonic() < self._skip_until:
                continue
            try:
                listed = packs.listing(source, log.id).get(log.id, [])
            except ObjectStoreError as error:
                return self._back_off(error)
            with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
                left.difference_update(*threads.map(attempt, listed, [own] * len(listed)))
            if given_up := own - log.referenced_among(own):  # meanwhile, so their erasure may have come too early
                log.erase(given_up, confirms=False)

    def _back_off(self, error: ObjectStoreError) -> None:
        _log.warning("%s; its blocks are recomputed when needed", error)
        self._skip_until = time.monotonic() + _BACKOFF_SECONDS
