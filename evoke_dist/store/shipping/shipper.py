"""The pool's tie to its object store. It runs in the router, on threads of its own, so no request waits for it."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from evoke_client.api.results import Progress
from evoke_client.errors import EvokeError, StoreError, UnavailableError
from evoke_dist.store import survey
from evoke_dist.store.members import Roster
from evoke_dist.store.membership import Membership
from evoke_dist.store.objects import ownership
from evoke_dist.store.objects.bucket import QUICK_SECONDS, Bucket
from evoke_dist.store.pool import StorePool
from evoke_dist.store.shipping.blocks import BlockShipper
from evoke_dist.store.shipping.logs import LogShipper
from evoke_dist.store.shipping.recovery import Recovery
from evoke_dist.telemetry import journal
from evoke_dist.transport import store_pb2 as pb

_ROUND_SECONDS = 1.0
_STARTING_ROUND_SECONDS = 0.2
_TOLERATED_LAG_SECONDS = 60.0  # with more, lost stores are given up on only by an operator
_CLOSE_SECONDS = 240.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    url: str
    log_lag_seconds: float
    block_lag_seconds: float
    used_bytes: int
    limit_bytes: int
    missing_logs: int


class Shipper:
    """In each round, the router passes the membership through `revised`, and then its roster through `roster`."""

    def __init__(self, url: str, limit_bytes: int, give_up_seconds: float, transport: str = "auto") -> None:
        self._url = url
        self._give_up_seconds = give_up_seconds
        self._pool = StorePool(Roster({}), transport)
        bucket = Bucket(url)
        self._ownership = ownership.Ownership(Bucket(url, QUICK_SECONDS))
        self._blocks = BlockShipper(self._pool, bucket, self._ownership, limit_bytes)
        self._logs = LogShipper(self._pool.members, bucket, self._ownership, self._blocks.note_change)
        self._recovery = Recovery(self._pool.members, bucket, self._logs)
        self._membership = Membership()
        self._errors: dict[str, EvokeError] = {}  # of each task's last round
        self._has_looked = False  # whether the shipped logs were compared with the pool's, or that has failed
        self._has_checked_packs = False
        self._last_lag_seconds = 0.0  # when the pool last had enough of its stores
        self._blocked_since: float | None = None
        self._own_at = 0.0
        self._closing = threading.Event()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        tasks = {self.own: self._closed} | dict.fromkeys(
            (self.ship_logs, self.ship_blocks, self.recover), self._closing
        )
        for task, until in tasks.items():
            self._threads.append(threading.Thread(target=self._repeat, args=(task, until), daemon=True))
            self._threads[-1].start()

    def revised(self, membership: Membership, addresses: Mapping[str, str]) -> Membership:
        """Takes over from an earlier pool, gives up on lost stores, and records that a recovery has ended."""
        first_version = self._ownership.record.first_version
        if membership.version < first_version:
            return membership.succeeding(first_version)
        plain = membership.roster(addresses)
        if plain.hides_logs(addresses):
            return self._without_lost(membership, plain.absent)
        self._blocked_since = None
        self._last_lag_seconds = self._lag_seconds()
        if self._logs.compared_version == membership.lost_version and not self._logs.missing:
            return membership.recovered_from(self._url)
        return membership

    def roster(self, membership: Membership, plain: Roster) -> Roster:
        self._membership = membership
        obstacle = self.readiness()
        roster = dataclasses.replace(
            plain,
            object_store=self._url,
            is_recovering=membership.object_store != self._url or bool(self._logs.missing),
            refusal="" if obstacle is None else str(getattr(obstacle, "step", obstacle)),
        )
        self._pool.update(roster)
        return roster

    def readiness(self) -> Progress | EvokeError | None:
        """Returns None if the pool may write logs. One that has all its logs may do so while the store is absent."""
        owner = self._ownership
        if owner.is_superseded:
            return owner.superseded_error()
        if not owner.term and (error := self._errors.get("own")):
            if isinstance(error, StoreError):
                return error
            return None if self._membership.object_store == self._url else StoreError(str(error))
        if owner.term and self._has_looked and self._membership.version >= owner.record.first_version:
            return None
        return Progress("Waiting for the object store")

    @property
    def errors(self) -> list[str]:
        return sorted({f"shipping: {error}" for error in self._errors.copy().values()})

    @property
    def is_current(self) -> bool:
        """Whether the deletions of more than a moment ago are shipped."""
        return self._logs.compared_version is not None and self._lag_seconds() < 5 * _ROUND_SECONDS

    def status(self) -> Status:
        blocks = self._blocks
        missing = len(self._logs.missing)
        return Status(
            self._url, self._lag_seconds(), blocks.lag_seconds, blocks.used_bytes, blocks.limit_bytes, missing
        )

    def session_names(self, tenant: str) -> list[str]:
        """Includes the sessions that are still to be brought back."""
        members = self._pool.members
        self._require_comparison()
        missing = [log for log in self._recovery.missing_names() if log.tenant == tenant]
        names = set(survey.session_names(members, tenant))
        names.update(log.name for log in missing if not survey.is_deleted(members, log))
        return sorted(names)

    def require_recovered(self, is_wanted: Callable[[pb.LogName], bool]) -> None:
        """Raises while such a log is only in the object store."""
        self._require_comparison()
        if self._recovery.awaits(is_wanted):
            raise UnavailableError(f"{len(self._logs.missing):,} logs are still being read from the object store")

    def own(self) -> bool:
        """This task and the next three return whether they have more to do at once."""
        membership = self._membership
        owner = self._ownership
        if owner.term:
            if time.monotonic() >= self._own_at:
                owner.renew(self._record())
                self._own_at = time.monotonic() + ownership.RENEW_SECONDS
        elif self._pool.members.links:
            members = self._pool.members
            is_owner = owner.acquire(membership.stores, membership.version, lambda: bool(survey.live_logs(members)))
            if is_owner and owner.record.first_version != owner.previous.first_version:
                shipped_until = time.gmtime(owner.previous.written_at - owner.previous.lag_seconds)
                until = time.strftime("%Y-%m-%d %H:%M:%S UTC", shipped_until)
                journal.log_event("recovering", f"the object store has the last service's logs until at least {until}")
        return False

    def ship_logs(self) -> bool:
        if self._ownership.term and self._pool.members.roster.version >= self._ownership.record.first_version:
            try:
                self._logs.step(on_compared=self._note_look)
            finally:
                self._note_look()
        return False

    def ship_blocks(self, at_once: bool = False) -> bool:
        logs = self._logs
        if logs.compared_version is None:
            return False
        if not self._has_checked_packs and not self._ownership.previous.is_complete:
            for id in logs.segments.copy():
                self._blocks.note_unchecked(id)
        self._has_checked_packs = True
        return self._blocks.step(lambda id: id in logs.segments, logs.missing.__contains__, at_once) > 0

    def recover(self) -> bool:
        roster = self._pool.members.roster
        return roster.is_recovering and not roster.refusal and self._recovery.step()

    def close(self) -> None:
        """Ships what is left, and releases the object store. The engines have stopped, and the stores still run."""
        self._closing.set()
        self._blocks.stop_at = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads[1:]:
            thread.join(max(self._blocks.stop_at - time.monotonic(), 0))
        is_complete = False
        try:
            if not self._ownership.term or any(thread.is_alive() for thread in self._threads[1:]):
                raise UnavailableError(f"the object store {self._url} does not answer, or is another service's")
            self.ship_logs()
            self._last_lag_seconds = 0.0
            while self.ship_blocks(at_once=True) and time.monotonic() < self._blocks.stop_at:
                pass
            is_complete = self._blocks.is_done
        except EvokeError as error:
            _log.warning("not everything was shipped, so keep the data folders: %s", error)
        self._closed.set()
        for thread in self._threads[:1]:
            thread.join()
        if self._ownership.term:
            with contextlib.suppress(EvokeError):  # the record then expires
                self._ownership.renew(dataclasses.replace(self._record(), is_released=True, is_complete=is_complete))
        self._pool.close()

    def _note_look(self) -> None:
        self._has_looked = True

    def _require_comparison(self) -> None:
        roster = self._pool.members.roster
        if roster.is_recovering and self._logs.compared_version != roster.lost_version:
            raise UnavailableError("the logs in the object store have not been listed yet")

    def _lag_seconds(self) -> float:
        return time.monotonic() - self._logs.shipped_until

    def _exposed_seconds(self) -> float:
        """How far the shipped logs were behind when the pool last had enough stores, under this router or the last."""
        inherited = self._ownership.previous.lag_seconds if self._logs.compared_version is None else 0.0
        return self._last_lag_seconds + inherited

    def _record(self) -> ownership.Record:
        return dataclasses.replace(
            self._ownership.record,
            stores=self._membership.stores,
            membership_version=self._membership.version,
            lag_seconds=self._exposed_seconds(),
        )

    def _without_lost(self, membership: Membership, absent: frozenset[str]) -> Membership:
        now = time.monotonic()
        if self._blocked_since is None:
            self._blocked_since = now
        lag_seconds = self._exposed_seconds()
        is_owner = self._ownership.term and "own" not in self._errors
        if not is_owner or now - self._blocked_since < self._give_up_seconds or lag_seconds > _TOLERATED_LAG_SECONDS:
            return membership
        journal.log_event(
            "recovering",
            f"{len(absent)} stores are lost, so their logs go on from the object store, "
            f"which has all but at most the last {lag_seconds + _ROUND_SECONDS:.0f} s before the loss",
        )
        return membership.without(absent)

    def _repeat(self, task: Callable[[], bool], until: threading.Event) -> None:
        name = task.__name__
        while not until.is_set():
            has_more = False
            try:
                has_more = task()
                self._errors.pop(name, None)
            except EvokeError as error:
                if name not in self._errors:
                    _log.warning("shipping: %s", error)
                self._errors[name] = error
            except Exception:  # the next round tries again
                _log.exception("the shipper's %s failed", name)
            if not has_more:
                is_starting = not self._errors and not self._has_looked
                until.wait(_STARTING_ROUND_SECONDS if is_starting else _ROUND_SECONDS)
