"""Pool maintenance: moves blocks and logs to the stores that should hold them, and replaces damaged copies of logs."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from evoke_client.errors import DamagedError, EvokeError, FencedError
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.store import survey
from evoke_dist.store.link import Link
from evoke_dist.store.logs.local import LocalLogs
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.members import Members
from evoke_dist.store.tiers.cache import TieredCache
from evoke_dist.transport import store_pb2 as pb

_KEYS_PER_ROUND = 1024
_BLOCKS_PER_WRITE = 8
_LOGS_AT_ONCE = 8  # a move mostly waits, for several round trips and syncs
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
        for start in range(0, len(missing), _BLOCKS_PER_WRITE):
            keys = missing[start : start + _BLOCKS_PER_WRITE]
            blocks = {key: block for key in keys if (block := tiers.cold.get(key))}
            if blocks:
                link.write(list(blocks.values()))
            if erased := [key for key in blocks if not tiers.keeps(key)]:  # while they were on their way
                link.call("EraseBlocks", pb.Keys(keys=erased))

    return list(members.ask(batches, send).errors)


def repair_logs(members: Members) -> bool:
    """Moves each log to the stores that should hold it. Returns whether all logs are now in place.

    Moving a log takes it over, so an engine that has it open gets a FencedError and reopens it.
    """
    with _repair_lock:
        roster = members.roster
        logs, unreachable = survey.log_copies(members, listing=pb.Listing(roster_version=roster.version))
        if unreachable != len(roster.absent) or not roster.serving:
            return False
        openable = [id for id in logs if not roster.hides_log(id, roster.addresses)]
        with ThreadPoolExecutor(_LOGS_AT_ONCE, "evoke-repair") as threads:
            repaired = list(threads.map(lambda id: _repair_log(members, id, logs[id]), openable))
        return all(repaired) and not roster.hides_logs(roster.addresses)


def _repair_log(members: Members, id: bytes, copies: survey.Copies) -> bool:
    """A log without entries moves too: it is a tombstone, or a writer is about to append to it."""
    newest, homes = survey.newest(copies), set(members.roster.homes(id))
    holders = {store for store, header in copies.items() if header.epoch == newest.epoch}
    log, epoch = newest.log if newest.length else pb.LogName(id=id), newest.epoch
    try:
        if not holders == homes == set(newest.replicas):
            epoch = ReplicatedLog(members, log, replicas=len(homes)).epoch
        for stale in copies.keys() - homes:  # a store that was given up on may have one outside the group
            try:
                members.links[stale].call("DropLog", pb.Seal(log=log, epoch=epoch))
            except FencedError:  # a writer sealed this copy, and then stopped before it finished the takeover
                members.links[stale].call("DropLog", pb.Seal(log=log, epoch=ReplicatedLog(members, log).epoch))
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
    logs = {header.id: header.log for header in damaged if header.log.name}  # a log may be damaged on several stores
    with _repair_lock, ThreadPoolExecutor(_LOGS_AT_ONCE, "evoke-repair") as threads:
        settled = list(threads.map(lambda log: _repair_damaged_log(members, log), logs.values()))
    return all(settled)


def _repair_damaged_log(members: Members, log: pb.LogName) -> bool:
    try:
        ReplicatedLog(members, log)
    except EvokeError as error:
        _log.warning("the damaged log of %r was not repaired: %s", log.name, error)
        return isinstance(error, DamagedError)
    return True
