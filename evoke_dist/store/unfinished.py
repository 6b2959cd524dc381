"""Finishes the erasures that their engines did not: after a crash, a failed compaction, or a store's absence.

The logs' headers record what is left to do, so the router can die at any moment too.
"""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Protocol

from evoke_client.api.requests import Identity
from evoke_client.errors import EvokeError
from evoke_dist.store import collection, survey
from evoke_dist.store.link import QUICK_SECONDS, Link
from evoke_dist.store.members import Members
from evoke_dist.transport import store_pb2 as pb

_LOOK_SECONDS = 10.0
_COMPACTION_SECONDS = 90.0  # longer than an engine gathers removals for
_RETRY_SECONDS = 30.0
_CONFIRMATION_SECONDS = 5.0  # an engine that is at work confirms sooner
_CLOSE_SECONDS = 20.0
_REST_PER_SECOND = 4  # a purge reads every log, so it gets at most a fifth of the time
_log = logging.getLogger(__name__)

_Listed = dict[str, list[pb.LogHeader]]  # by store id


class Engines(Protocol):
    def compact(self, session: Identity) -> Future[None]:
        """Starts to take the removed text out of a session's log."""

    def forget_stale(self) -> bool:
        """Has each engine drop its outdated sessions and its buffers. Returns whether all have."""

    def keys_in_use(self) -> Iterable[bytes]: ...


class UnfinishedErasures:
    def __init__(self, members: Members, engines: Engines) -> None:
        self._members = members
        self._engines = engines
        self._lock = threading.Lock()
        self._look_at = 0.0
        self._compact_at: dict[Identity, float] = {}
        self._compactions: dict[Identity, Future[None]] = {}
        self._purge_at: dict[tuple[bytes, int], float] = {}  # by log id and epoch
        self._resting_until = 0.0
        self.error: str | None = None  # why the last purge failed

    def step(self, pool_is_whole: bool) -> None:
        """Call it regularly, on a thread that may block."""
        with self._lock:
            now = time.monotonic()
            if now < self._look_at:
                return
            self._look_at = now + _LOOK_SECONDS
            listed = self._list()
            self._compact_overdue(_with_removed_text(listed), now)
            self._purge_at = {
                erasure: self._purge_at.get(erasure, now + _CONFIRMATION_SECONDS) for erasure in _erasures(listed)
            }
            overdue = {erasure for erasure, due_at in self._purge_at.items() if due_at <= now}
            if now >= self._resting_until:
                self._purge(listed, overdue, pool_is_whole)

    def finish(self, pool_is_whole: bool, has_engines: bool) -> None:
        """Does at once all that is left, before a clean stop."""
        with self._lock:
            listed = self._list()
            if has_engines and (sessions := _with_removed_text(listed)):
                wait([self._engines.compact(session) for session in sessions], _CLOSE_SECONDS + len(sessions))
                listed = self._list()
            self._purge(listed, _erasures(listed), pool_is_whole)

    def _list(self) -> _Listed:
        links = self._members.reachable(QUICK_SECONDS, retry=False)
        return survey.log_headers(self._members, links, pb.Listing(unerased=True))

    def _compact_overdue(self, sessions: set[Identity], now: float) -> None:
        self._compact_at = {each: self._compact_at.get(each, now + _COMPACTION_SECONDS) for each in sessions}
        self._compactions = {each: started for each, started in self._compactions.items() if not started.done()}
        for session in sessions - self._compactions.keys():
            if self._compact_at[session] <= now:
                self._compact_at[session] = now + _RETRY_SECONDS
                self._compactions[session] = self._engines.compact(session)

    def _purge(self, listed: _Listed, erasures: set[tuple[bytes, int]], pool_is_whole: bool) -> None:
        """Their keys are no longer known, so it erases every block that no log refers to.

        It waits for an absent store to return or be given up on. While blocks move between stores it could miss one, so
        it then confirms nothing, and runs again.
        """

        def confirm(link: Link) -> None:
            for header in listed[link.store_id]:
                if epochs := [epoch for epoch in header.unerased_epochs if (header.id, epoch) in erasures]:
                    log = pb.LogName(tenant=header.log.tenant, id=header.id)
                    link.call("ConfirmErased", pb.LogHeader(log=log, unerased_epochs=epochs))

        self.error = None
        if not erasures or self._members.roster.absent:
            return
        started = time.monotonic()
        try:
            has_all_engines = self._engines.forget_stale()
            collection.purge(self._members, self._engines.keys_in_use)
            if has_all_engines and pool_is_whole:
                self._members.ask(self._members.links_to(listed), confirm).all()
        except EvokeError as error:
            self.error = f"deleted data is not erased from every store yet: {error}"
            _log.warning("%s", self.error)
        self._resting_until = time.monotonic() + _REST_PER_SECOND * (time.monotonic() - started)


def _with_removed_text(listed: _Listed) -> set[Identity]:
    headers = (header for own in listed.values() for header in own)
    return {(header.log.tenant, header.log.name) for header in headers if header.has_removed_text}


def _erasures(listed: _Listed) -> set[tuple[bytes, int]]:
    return {(header.id, epoch) for own in listed.values() for header in own for epoch in header.unerased_epochs}
