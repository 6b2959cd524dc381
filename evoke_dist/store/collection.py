"""Garbage collection: removes the blocks that no log refers to, and the headers of logs that are gone."""

import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from evoke_client.errors import EvokeError, UnavailableError
from evoke_dist.store import survey, upkeep
from evoke_dist.store.link import BULK_SECONDS, Link
from evoke_dist.store.logs.references import is_among, marks_of
from evoke_dist.store.members import Members
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport import store_pb2 as pb

_MARK_ATTEMPTS = 3
_FAILURES_BEFORE_ERROR = 3
_log = logging.getLogger(__name__)


class Collector:
    """Removes blocks that no log refers to. Each failure is logged and counted, and several in a row are an error."""

    def __init__(self, members: Members, grace_seconds: float, counters: Counters) -> None:
        self._members, self._grace_seconds, self._counters = members, grace_seconds, counters
        self._failures, self._cause = 0, ""
        self._empty: set[tuple[bytes, int]] = set()  # the ids and seals of the headers that were freeable last time

    @property
    def error(self) -> str | None:
        message = f"unused blocks were not collected {self._failures} times in a row: {self._cause}"
        return message if self._failures >= _FAILURES_BEFORE_ERROR else None

    def collect(self, pool_is_whole: bool = True, frees_headers: bool = True) -> bool:
        """Returns False if a store is unreachable or the pool awaits repair: an unseen log may need any block.

        A tombstone is all that tells of a deletion which is not shipped yet, so `frees_headers` is off until then.
        """
        try:
            if not pool_is_whole:
                raise UnavailableError("the pool's repair has not finished")
            _mark_and_sweep(self._members, (), lambda: pb.Sweep(grace_seconds=self._grace_seconds))
            if frees_headers:
                self._free_headers()
            self._failures = 0
        except EvokeError as error:
            self._failures, self._cause = self._failures + 1, str(error)
            _log.warning("unused blocks were not collected: %s", error)
        self._counters.add("collections/failed" if self._failures else "collections/done")
        return not self._failures

    def _free_headers(self) -> None:
        """Frees the headers without entries that two collections in a row have seen, unless one hides an older copy.

        A store that was given up on may return with a copy of any log that existed then, so those tombstones stay.
        """
        members, lost_version = self._members, self._members.roster.lost_version
        listed = survey.log_headers(members, links := members.links.values(), pb.Listing())
        if len(listed) < len(links):
            raise UnavailableError(f"{len(links) - len(listed)} of the stores did not list their logs")
        headers = [header for own in listed.values() for header in own]
        needed = {each.id for each in headers if each.length or (each.epoch and each.created_version < lost_version)}
        empty = {(each.id, each.sealed_epoch) for each in headers if not each.epoch or each.id not in needed}
        due, self._empty = empty & self._empty, empty

        def free(link: Link) -> None:
            own = (each for each in listed[link.store_id] if not each.epoch or each.id not in needed)
            if freed := [each for each in own if (each.id, each.sealed_epoch) in due]:
                link.call("FreeLogs", iter(freed), BULK_SECONDS)

        members.ask(links, free).all()


def collect(members: Members, grace_seconds: float) -> bool:
    return Collector(members, grace_seconds, Counters()).collect()


def purge(members: Members, in_use: Callable[[], Iterable[bytes]], spaces: Collection[bytes] = ()) -> int:
    """Erases the outdated copies of logs, and now collects these key spaces, or all. Returns the number of blocks.

    Running requests have blocks that no log refers to yet. `in_use` lists those that exist, and blocks written after
    that call are kept because of their timestamps.
    """
    links = members.reachable()
    if len(links) < len(members.links) or members.roster.absent or not upkeep.repair_logs(members):
        raise UnavailableError("a store does not answer, or the pool's repair has not finished")
    before = survey.block_copies(members, links)  # also flushes warm blocks to disk, which gives them timestamps
    started = time.monotonic()
    _mark_and_sweep(members, in_use(), lambda: pb.Sweep(grace_seconds=time.monotonic() - started, spaces=spaces))
    return len(before.keys() - survey.block_copies(members, links).keys())


def _mark_and_sweep(members: Members, keep: Iterable[bytes], final_message: Callable[[], pb.Sweep]) -> None:
    links, found = members.links.values(), [marks_of(keep)]

    def mark(link: Link) -> None:
        found.extend([marks_of(part.keys) for part in link.stream("ListReferences", pb.Empty())])

    def holders() -> dict[bytes, set[str]]:
        logs, unreachable = survey.log_copies(members)
        if unreachable:
            raise UnavailableError(f"{unreachable} of the stores did not answer, and their logs may need any block")
        return {id: set(copies) for id, copies in logs.items()}

    for _ in range(_MARK_ATTEMPTS):  # marking can miss a log that moves between stores, so repeat if one did
        before = holders()
        members.ask(links, mark).all()
        after = holders()
        if all(stores & after[id] for id, stores in before.items() if id in after):
            break
    else:
        raise UnavailableError("logs kept moving between the stores")

    referenced = np.unique(np.concatenate(found))

    def sweep(link: Link) -> None:
        """Tells a store only of the keys that it has. A block that arrives after the listing is too new to remove."""
        parts, listed_at = [], time.monotonic()
        for part in link.stream("ListBlocks", pb.Empty()):
            is_kept = is_among(marks_of(part.keys), referenced)
            parts.append(pb.Sweep(referenced=itertools.compress(part.keys, is_kept)))

        def messages() -> Iterator[pb.Sweep]:
            yield from parts
            last = final_message()
            last.grace_seconds = max(last.grace_seconds, time.monotonic() - listed_at)
            yield last

        link.call("SweepBlocks", messages(), BULK_SECONDS)

    members.ask(links, sweep).all()
