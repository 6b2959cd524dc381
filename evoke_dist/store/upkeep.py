"""Pool maintenance: moves blocks and logs to the stores that should hold them, and garbage-collects unused blocks."""

import itertools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import DamagedError, EvokeError, FencedError, UnavailableError
from evoke_dist.store import survey
from evoke_dist.store.link import BULK_SECONDS, Link
from evoke_dist.store.logs.local import LocalLogs
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.members import Members
from evoke_dist.store.tiers.cache import TieredCache
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport import store_pb2 as pb
from evoke_dist.transport import wire

_KEYS_PER_ROUND = 1024
_BLOCKS_PER_WRITE = 8
_MARK_ATTEMPTS = 3
_FAILURES_BEFORE_ERROR = 3
_repair_lock = threading.Lock()  # two concurrent repairs would keep taking each log over from each other
_log = logging.getLogger(__name__)


def rebalance_blocks(tiers: TieredCache, store_id: str, members: Members) -> bool:
    """Copies this store's blocks to their replicas, then drops those that belong elsewhere. False if unfinished."""
    links, roster = members.links, members.roster
    keys, done = tiers.saved_keys(), store_id in links and bool(roster.serving)
    for start in range(0, len(keys) if done else 0, _KEYS_PER_ROUND):
        batches, misplaced = defaultdict[Link, list[BlockKey]](list), set()
        for key in keys[start : start + _KEYS_PER_ROUND]:
            homes = roster.homes(key)
            for home in set(homes) - {store_id}:
                batches[links[home]].append(key)
            if store_id not in homes:
                misplaced.add(key)
        failed = _send_missing(tiers, members, batches)
        tiers.remove(list(misplaced.difference(*(batches[links[id]] for id in failed))))
        done = done and not failed
    return done


def _send_missing(tiers: TieredCache, members: Members, batches: dict[Link, list[BlockKey]]) -> list[str]:
    """Sends each store the blocks of its batch that it does not have. Returns the ids of the stores that failed."""

    def send(link: Link) -> None:
        missing = link.call("LackedBlocks", pb.Keys(keys=batches[link])).keys
        blocks = filter(None, map(tiers.cold.get, missing))
        while batch := list(itertools.islice(blocks, _BLOCKS_PER_WRITE)):
            link.write(batch)

    return list(members.ask(batches, send).errors)


def repair_logs(members: Members) -> bool:
    """Moves each log to the stores that should hold it. Returns whether all logs are now in place.

    Moving a log takes it over, so an engine that has it open gets a FencedError and reopens it.
    """
    with _repair_lock:
        logs, unreachable = survey.log_copies(members)
        roster = members.roster
        if unreachable != len(roster.absent) or unreachable >= roster.log_copies or not roster.serving:
            return False
        repaired = [_repair_log(members, id, copies) for id, copies in logs.items()]
        return all(repaired)


def _repair_log(members: Members, id: bytes, copies: survey.Copies) -> bool:
    newest, homes = survey.newest(copies), set(members.roster.homes(id))
    holders = {store for store, header in copies.items() if header.epoch == newest.epoch}
    try:
        if newest.length and not holders == homes == set(newest.replicas):
            ReplicatedLog(members, newest.log, replicas=len(homes))
        elif newest.deleted or holders == set(newest.replicas):
            for stale in [store for store in copies.keys() - holders if copies[store].length]:
                try:
                    members.links[stale].call("DropLog", pb.Seal(log=copies[stale].log, epoch=newest.epoch))
                except FencedError:  # a writer sealed this copy, and then stopped before it finished the takeover
                    ReplicatedLog(members, copies[stale].log)
    except (EvokeError, KeyError) as error:  # KeyError: a store left the pool during the repair
        _log.warning("the log of %r was not repaired: %s", newest.log.name, error)
        return False
    return True


def scrub_logs(logs: LocalLogs, members: Members) -> bool:
    """Checks this store's logs, and repairs damaged ones from their other replicas. False if it should be retried."""
    try:
        return logs.check_file() and repair_damaged_logs(members, logs.verify()[1])
    except EvokeError as error:
        _log.warning("the logs were not checked: %s", error)
        return False


def repair_damaged_logs(members: Members, damaged: Iterable[pb.LogHeader]) -> bool:
    """Reopens each log, which overwrites its damaged copies. Returns False if a retry could repair more.

    A log with a damaged header has no name, so it is skipped here. `repair_logs` treats that copy as missing.
    """
    done = True
    for log in [header.log for header in damaged if header.log.name]:
        try:
            with _repair_lock:
                ReplicatedLog(members, log)
        except EvokeError as error:
            _log.warning("the damaged log of %r was not repaired: %s", log.name, error)
            done = done and isinstance(error, DamagedError)
    return done


class Collector:
    """Removes blocks that no log refers to. Each failure is logged and counted, and several in a row are an error."""

    def __init__(self, members: Members, grace_seconds: float, counters: Counters) -> None:
        self._members, self._grace_seconds, self._counters = members, grace_seconds, counters
        self._failures, self._cause = 0, ""

    @property
    def error(self) -> str | None:
        message = f"unused blocks were not collected {self._failures} times in a row: {self._cause}"
        return message if self._failures >= _FAILURES_BEFORE_ERROR else None

    def collect(self, pool_is_whole: bool = True) -> bool:
        """Returns False if a store is unreachable or the pool awaits repair: an unseen log may need any block."""
        try:
            if not pool_is_whole:
                raise UnavailableError("the pool's repair has not finished")
            _mark_and_sweep(self._members, (), lambda: pb.Sweep(grace_seconds=self._grace_seconds))
            self._failures = 0
        except EvokeError as error:
            self._failures, self._cause = self._failures + 1, str(error)
            _log.warning("unused blocks were not collected: %s", error)
        self._counters.add("collections/failed" if self._failures else "collections/done")
        return not self._failures


def collect(members: Members, grace_seconds: float) -> bool:
    return Collector(members, grace_seconds, Counters()).collect()


def purge(members: Members, spaces: Collection[bytes], in_use: Callable[[], Iterable[bytes]]) -> int | None:
    """Garbage-collects these key spaces now. Returns the number of blocks removed, or None if a store is unreachable.

    Running requests have blocks that no log refers to yet. `in_use` lists those that exist, and blocks written after
    that call are kept because of their timestamps.
    """
    links = members.reachable()
    if len(links) < len(members.links) or not spaces:
        return None
    before = survey.block_copies(members, links)  # also flushes warm blocks to disk, which gives them timestamps
    started = time.monotonic()
    try:
        _mark_and_sweep(members, in_use(), lambda: pb.Sweep(grace_seconds=time.monotonic() - started, spaces=spaces))
    except EvokeError as error:
        _log.warning("a deleted session's blocks were not erased: %s", error)
        return None
    return len(before.keys() - survey.block_copies(members, links).keys())


def _mark_and_sweep(members: Members, keep: Iterable[bytes], final_message: Callable[[], pb.Sweep]) -> None:
    links, referenced = members.links.values(), set(keep)

    def mark(link: Link) -> None:
        for part in link.stream("ListReferences", pb.Empty()):
            referenced.update(part.keys)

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

    def parts() -> Iterator[pb.Sweep]:
        yield from (pb.Sweep(referenced=keys) for keys in wire.key_batches(list(referenced)))
        yield final_message()

    members.ask(links, lambda link: link.call("SweepBlocks", parts(), BULK_SECONDS)).all()
