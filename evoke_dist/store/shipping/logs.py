"""Keeps the shipped logs equal to the pool's, and finds those that only the object store has."""

import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.store import survey
from evoke_dist.store.link import QUICK_SECONDS
from evoke_dist.store.members import Members
from evoke_dist.store.objects import segments
from evoke_dist.store.objects.bucket import Bucket, ObjectStoreError
from evoke_dist.store.objects.ownership import Ownership
from evoke_dist.store.objects.segments import Segment
from evoke_dist.transport import store_pb2 as pb

_LOGS_AT_ONCE = 16
_LATE_WRITE_SECONDS = 300.0  # a write that timed out, or one of the last owner's, has landed by then
_LIST_SECONDS = 1800.0
# A chain is written again as one segment when it has this many, and one more for each so many bytes of the log.
_LONGEST_CHAIN = 32
_BYTES_PER_SEGMENT = 256 << 10


class LogShipper:
    """One thread calls `step`. Others may read the attributes, and take ids out of `missing`."""

    def __init__(
        self, members: Members, bucket: Bucket, ownership: Ownership, on_change: Callable[[bytes, bool], None]
    ) -> None:
        """`on_change` gets the id of each log that was shipped, and whether text may have left it."""
        self._members = members
        self._bucket = bucket
        self._ownership = ownership
        self._on_change = on_change
        self.segments: dict[bytes, list[Segment]] = {}  # by log id: all that may exist, oldest first
        self.pending: set[bytes] = set()  # ids of the logs that may differ from their shipped copies
        self.missing: set[bytes] = set()  # ids of the logs whose shipped copies are newer than the pool's
        self.shipped_until = time.monotonic()  # whatever was acknowledged before this is shipped
        self.compared_version: int | None = None  # the roster's `lost_version` when all logs were last compared
        self._must_compare = True
        self._list_at = 0.0
        self._numbers = itertools.count(1)
        self._uncertain: set[bytes] = set()  # ids of the logs whose last write failed, and may yet land

    def step(self, on_compared: Callable[[], None]) -> None:
        """Finds the missing logs, and then ships all that has changed. It tries every log before it raises."""
        started = time.monotonic()
        if started >= self._list_at:
            is_first = self.compared_version is None
            self.segments = segments.listing(self._bucket)
            self._list_at = started + (_LATE_WRITE_SECONDS if is_first else _LIST_SECONDS)
            self._must_compare = True
        sees_all = self._find_changes()
        on_compared()
        with ThreadPoolExecutor(_LOGS_AT_ONCE) as threads:
            errors = list(filter(None, threads.map(self._try_to_ship, list(self.pending))))
        if errors:
            raise errors[0]
        if not sees_all:
            raise UnavailableError("too many stores do not answer to tell which logs have changed")
        self.shipped_until = started

    def _find_changes(self) -> bool:
        """Returns whether enough stores answered for every change to be seen."""
        members = self._members
        roster = members.roster
        links = members.reachable(QUICK_SECONDS, retry=False)
        must_compare = self._must_compare or self.compared_version != roster.lost_version
        changed = survey.log_headers(members, links, pb.Listing(changed=True))
        self._must_compare = must_compare or len(changed) < len(links)  # a store tells of each change only once
        for header in itertools.chain(*changed.values()):
            if header.epoch and not self._is_shipped(header):
                self.pending.add(header.id)
        if roster.hides_logs(changed):
            return False
        if self._must_compare:
            logs, unreachable = survey.log_copies(members, links)
            if unreachable > len(roster.addresses) + len(roster.absent) - len(changed):  # one more has fallen silent
                return False
            self._compare({id: survey.newest(copies) for id, copies in logs.items()})
            self.compared_version = roster.lost_version
            self._must_compare = False
        return True

    def _compare(self, headers: dict[bytes, pb.LogHeader]) -> None:
        for id in headers.keys() | self.segments.keys():
            header = headers.get(id, pb.LogHeader(id=id))
            chain = segments.chain_of(self.segments.get(id, []))
            if chain and chain[-1].epoch > header.epoch:
                self.missing.add(id)
            elif not self._is_shipped(header):
                self.pending.add(id)

    def _is_shipped(self, header: pb.LogHeader) -> bool:
        known = self.segments.get(header.id)
        if header.id in self._uncertain:
            return False
        if not known:
            return not header.length
        is_equal = (known[-1].epoch, known[-1].end) == (header.epoch, header.length)
        return is_equal and segments.chain_of(known) == known

    def _try_to_ship(self, id: bytes) -> EvokeError | None:
        try:
            self._ship(id)
        except EvokeError as error:
            return error
        self.pending.discard(id)
        return None

    def _ship(self, id: bytes) -> None:
        self._ownership.check()
        roster = self._members.roster
        copies = survey.copies_of(self._members, pb.LogName(id=id))
        if roster.hides_log(id, copies):
            raise UnavailableError(f"the stores of the log {id.hex()} do not answer")
        header = survey.newest(copies)
        if id in self._uncertain:
            self.segments[id] = segments.listing(self._bucket, id).get(id, [])
        chain = segments.chain_of(self.segments.get(id, []))
        if chain and chain[-1].epoch > header.epoch:
            self.missing.add(id)
            return
        chain = self._write(id, copies, chain) if header.length else []
        leftovers = [segment for segment in self.segments.get(id, []) if segment not in chain]
        if leftovers:
            self._delete(id, leftovers)
            self._on_change(id, True)
        if not chain:
            self.segments.pop(id, None)
        self._uncertain.discard(id)

    def _write(self, id: bytes, copies: survey.Copies, chain: list[Segment]) -> list[Segment]:
        """Continues the chain if the log still begins with it, or else begins a new one. Returns the log's chain."""
        header = survey.newest(copies)
        entries = survey.read_from(self._members, id, copies, chain[-1].end - 1) if chain else []
        continues = bool(entries) and segments.digest_of(entries.pop(0)) == chain[-1].last_digest
        if continues and not entries:
            return chain
        is_long = len(chain) >= _LONGEST_CHAIN + header.log_bytes // _BYTES_PER_SEGMENT
        if not continues or is_long or chain[-1].term != self._ownership.term or id in self._uncertain:
            chain = []
            entries = survey.read_from(self._members, id, copies, 0)
        if not entries:  # it has just been deleted
            return []
        start = chain[-1].end if chain else 0
        last_digest = segments.digest_of(entries[-1])
        term = self._ownership.term
        segment = Segment(id, term, next(self._numbers), header.epoch, start, start + len(entries), last_digest)
        self._ownership.check()
        try:
            self._bucket.put(segment.path, segments.encode(header.log, entries))
        except ObjectStoreError:
            self._uncertain.add(id)
            self._list_at = min(self._list_at, time.monotonic() + _LATE_WRITE_SECONDS)
            raise
        self.segments[id] = [*self.segments.get(id, []), segment]
        self._on_change(id, False)
        return [*chain, segment]

    def _delete(self, id: bytes, leftovers: Iterable[Segment]) -> None:
        """The oldest goes first, so that a crash never makes an older chain the newest."""
        for segment in leftovers:
            self._ownership.check()
            self._bucket.delete(segment.path)
            self.segments[id] = [each for each in self.segments[id] if each != segment]
