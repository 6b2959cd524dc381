"""Keeps each shipped log's packs equal to the blocks that it refers to, under a byte limit."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from evoke_client.api.results import Tier
from evoke_client.errors import EvokeError
from evoke_dist.blocks.format import Buffer, pack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store import survey
from evoke_dist.store.logs.keys import LogKeys, split_keys
from evoke_dist.store.objects import packs
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from evoke_dist.store.objects.ownership import Ownership
from evoke_dist.store.objects.packs import Pack
from evoke_dist.store.pool import StorePool
from evoke_dist.transport import store_pb2 as pb

PACK_BYTES = 8 << 20
_SMALLEST_PACK_BYTES = 2 << 20  # less than this waits for more blocks
_GATHER_SECONDS = 10.0
_LONGEST_WAIT_SECONDS = 60.0
_BLOCKS_PER_READ = 4
_LOGS_AT_ONCE = 4
_LOGS_PER_STEP = 64  # so that an erasure does not wait for a long backlog


@dataclass(frozen=True)
class _Due:
    since: float
    at: float
    may_evict: bool = True


class BlockShipper:
    """One thread calls `step`, and any may call `note_change`."""

    def __init__(self, pool: StorePool, bucket: Bucket, ownership: Ownership, limit_bytes: int) -> None:
        self._pool = pool
        self._bucket = bucket
        self._ownership = ownership
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.stop_at = math.inf  # no more blocks are read after this time
        self._lock = threading.Lock()
        self._packs: dict[bytes, list[Pack]] = {}  # by log id, the least recently shipped first
        self._is_listed = False
        self._due: dict[bytes, _Due] = {}
        self._running: dict[bytes, _Due] = {}

    @property
    def lag_seconds(self) -> float:
        with self._lock:
            waiting = [*self._due.values(), *self._running.values()]
        return max((time.monotonic() - due.since for due in waiting), default=0.0)

    @property
    def is_done(self) -> bool:
        return self._is_listed and not self._due and not self._running

    def note_change(self, id: bytes, may_erase: bool) -> None:
        now = time.monotonic()
        self._plan(id, _Due(now, now if may_erase else now + _GATHER_SECONDS))

    def note_unchecked(self, id: bytes) -> None:
        """For a log that the last owner may not have finished. It pushes no other log's packs out."""
        now = time.monotonic()
        self._plan(id, _Due(now, now + _GATHER_SECONDS, may_evict=False))

    def step(self, is_shipped: Callable[[bytes], bool], is_missing: Callable[[bytes], bool], at_once: bool) -> int:
        """Returns how many logs it took up. A log that the pool is still missing keeps its packs as they are."""
        if not self._is_listed:
            self._list(is_shipped)
        now = math.inf if at_once else time.monotonic()
        with self._lock:
            ids = [id for id, due in self._due.items() if due.at <= now and not is_missing(id)]
            ids.sort(key=lambda id: (not self._due[id].may_evict, self._due[id].at))
            self._running = {id: self._due.pop(id) for id in ids[:_LOGS_PER_STEP]}

        def attempt(id: bytes) -> EvokeError | None:
            due = self._running[id]
            last_at = due.since + _LONGEST_WAIT_SECONDS
            try:
                if not is_shipped(id):
                    self._delete(self._packs.get(id, []))
                elif not self._ship(id, now >= last_at, due.may_evict):
                    self._plan(id, _Due(due.since, last_at, due.may_evict))
            except EvokeError as error:
                self._plan(id, _Due(due.since, time.monotonic() + _GATHER_SECONDS, due.may_evict))
                return error
            return None

        try:
            with ThreadPoolExecutor(_LOGS_AT_ONCE) as threads:
                outcomes = list(threads.map(attempt, self._running))
        finally:
            self._running = {}
        for error in filter(None, outcomes):
            raise error
        return len(outcomes)

    def _plan(self, id: bytes, due: _Due) -> None:
        with self._lock:
            old = self._due.get(id, due)
            self._due[id] = _Due(min(old.since, due.since), min(old.at, due.at), old.may_evict or due.may_evict)

    def _list(self, is_shipped: Callable[[bytes], bool]) -> None:
        listed = packs.listing(self._bucket)
        by_age = sorted(listed, key=lambda id: max(each.written_ns for each in listed[id]))
        self._packs = {id: listed[id] for id in by_age}
        self.used_bytes = sum(each.size_bytes for own in listed.values() for each in own)
        for id in listed:
            if not is_shipped(id):
                self.note_change(id, may_erase=True)
        self._make_room(0, b"", may_evict=True)  # the limit may have been lowered
        self._is_listed = True

    def _ship(self, id: bytes, is_last_try: bool, may_evict: bool) -> bool:
        """Returns False if it left blocks for later: too few for a pack, or ones that an engine has yet to store."""
        copies = survey.copies_of(self._pool.members, pb.LogName(id=id))
        references = LogKeys(survey.read_from(self._pool.members, id, copies)).references
        wanted = dict.fromkeys(map(BlockKey, split_keys(b"".join(references.values()))))  # neighbours stay together
        shipped: set[BlockKey] = set()
        for old in self._packs.get(id, []):
            keys = packs.index_of(self._bucket, old).keys()
            if keys and keys <= wanted.keys():
                shipped.update(keys)
                continue
            kept = packs.read(self._bucket, old, wanted)
            self._delete([old])  # first, so that a full object store does not stop an erasure
            if kept and self._put(id, dict(kept), may_evict):
                shipped.update(kept)
        lacking = [key for key in wanted if key not in shipped]
        gathered: dict[BlockKey, Buffer] = {}

        def gather(key: BlockKey, _: Tier, payload: memoryview) -> None:
            gathered[key] = pack(key, payload)

        for start in range(0, len(lacking), _BLOCKS_PER_READ):
            if time.monotonic() > self.stop_at:
                return False
            self._pool.get(lacking[start : start + _BLOCKS_PER_READ], gather)
            if sum(map(len, gathered.values())) >= PACK_BYTES:
                if not self._put(id, gathered, may_evict):
                    return True
                shipped.update(gathered)
                gathered.clear()
        if gathered and (is_last_try or sum(map(len, gathered.values())) >= _SMALLEST_PACK_BYTES):
            if not self._put(id, gathered, may_evict):
                return True
            shipped.update(gathered)
        return is_last_try or shipped >= wanted.keys()

    def _put(self, id: bytes, blocks: dict[BlockKey, Buffer], may_evict: bool) -> bool:
        """Returns False if the limit leaves no room."""
        content = packs.encode(blocks)
        new = Pack(id, time.time_ns(), len(blocks), len(content))
        if not self._make_room(len(content), id, may_evict):
            return False
        try:
            self._ownership.check()
            self._bucket.put(new.path, content)
        except ObjectStoreError:
            self._is_listed = False  # the write may have landed
            raise
        with self._lock:
            self._packs[id] = [*self._packs.pop(id, []), new]
        return True

    def _make_room(self, size_bytes: int, id: bytes, may_evict: bool) -> bool:
        """Reserves the bytes. It evicts the packs of the logs that were shipped least recently."""
        while True:
            with self._lock:
                if self.used_bytes + size_bytes <= self.limit_bytes:
                    self.used_bytes += size_bytes
                    return True
                others = (own for other, own in self._packs.items() if other != id and other not in self._running)
                oldest = next(others, None)
            if not oldest or not may_evict or size_bytes > self.limit_bytes:
                return False
            self._delete(oldest[-1:])

    def _delete(self, unwanted: list[Pack]) -> None:
        for each in unwanted:
            self._ownership.check()
            self._bucket.delete(each.path)
            with self._lock:
                own = self._packs.get(each.id, [])
                if each in own:
                    self.used_bytes -= each.size_bytes
                    self._packs[each.id] = [other for other in own if other != each]
                    if not self._packs[each.id]:
                        del self._packs[each.id]
