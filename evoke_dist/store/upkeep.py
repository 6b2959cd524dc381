"""Keeping the pool whole: blocks and logs on the stores that should have them, and nothing that no log refers to."""

import itertools
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import DamagedError, EvokeError, FencedError
from evoke_dist.store import survey
from evoke_dist.store.link import BULK_SECONDS, Link
from evoke_dist.store.logs.local import Logs
from evoke_dist.store.logs.replicated import ReplicatedLog
from evoke_dist.store.members import Members
from evoke_dist.store.tiers.cache import Tiers
from evoke_dist.transport import store_pb2 as pb

_KEYS_PER_ROUND = 1024
_BLOCKS_PER_WRITE = 8
_KEYS_PER_MESSAGE = 10_000
_MARKS = 3
_repairing = threading.Lock()  # two at once would take each log from one another
_log = logging.getLogger(__name__)


def rebalance_blocks(tiers: Tiers, store_id: str, members: Members) -> bool:
    """Run by each store. It sends its blocks to their replicas, and drops those that it should not have once they
    are all there. Returns whether that is done.
    """
    links, roster = members.links, members.roster
    keys, done = tiers.saved_keys(), store_id in links and bool(roster.serving)
    for start in range(0, len(keys) if done else 0, _KEYS_PER_ROUND):
        shares, foreign = defaultdict[Link, list[BlockKey]](list), set()
        for key in keys[start : start + _KEYS_PER_ROUND]:
            homes = roster.homes(key)
            for home in homes:
                if home != store_id:
                    shares[links[home]].append(key)
            if store_id not in homes:
                foreign.add(key)
        failed = _send_lacked(tiers, members, shares)
        tiers.remove(list(foreign.difference(*(shares[links[id]] for id in failed))))
        done = done and not failed
    return done


def _send_lacked(tiers: Tiers, members: Members, shares: dict[Link, list[BlockKey]]) -> list[str]:
    """Returns the stores that failed."""

    def send(link: Link) -> None:
        lacked = link.call("LackedBlocks", pb.Keys(keys=shares[link])).keys
        blocks = filter(None, map(tiers.cold.get, lacked))
        while batch := list(itertools.islice(blocks, _BLOCKS_PER_WRITE)):
            link.write(batch)

    return list(members.ask(shares, send).errors)


def repair_logs(members: Members) -> bool:
    """Moves each log that is not on its best stores there. Returns whether every log now is.

    Moving a log takes it over. An engine that has it open is fenced, and opens it again.
    """
    with _repairing:
        return _repair_logs(members)


def _repair_logs(members: Members) -> bool:
    logs, silent = survey.log_copies(members)
    done = silent == len(members.roster.absent) and silent < members.roster.log_copies and bool(members.roster.serving)
    for id, copies in logs.items() if done else ():
        newest = survey.newest(copies)
        holders = {store for store, header in copies.items() if header.epoch == newest.epoch}
        homes = set(members.roster.homes(id))
        try:
            if newest.length and not holders == homes == set(newest.replicas):
                ReplicatedLog(members, newest.log, replicas=len(homes))
            elif newest.deleted or holders == set(newest.replicas):
                for stale in [store for store in copies.keys() - holders if copies[store].length]:
                    try:
                        members.links[stale].call("DropLog", pb.Seal(log=copies[stale].log, epoch=newest.epoch))
                    except FencedError:  # by a writer that gave up halfway
                        ReplicatedLog(members, copies[stale].log)
        except (EvokeError, KeyError) as error:  # a store may leave meanwhile
            _log.warning("the log of %r was not repaired: %s", newest.log.name, error)
            done = False
    return done


def scrub_logs(logs: Logs, members: Members) -> bool:
    """Run by each store, to find damage while the other replica is still whole. Returns whether that is done."""
    try:
        return logs.check_file() and mend_logs(members, logs.verify()[1])
    except EvokeError as error:
        _log.warning("the logs were not checked: %s", error)
        return False


def mend_logs(members: Members, damaged: Iterable[pb.LogHeader]) -> bool:
    """Opening a log copies it anew to a replica that is damaged. Returns False if another try could mend more.

    A damaged header has no name. `repair_logs` sees that copy as missing.
    """
    done = True
    for log in [header.log for header in damaged if header.log.name]:
        try:
            with _repairing:
                ReplicatedLog(members, log)
        except EvokeError as error:
            _log.warning("the damaged log of %r was not mended: %s", log.name, error)
            done = done and isinstance(error, DamagedError)
    return done


def collect(members: Members, grace_seconds: float) -> bool:
    """Marks from the logs, then sweeps. Not while a store is silent: it may hold the only log that needs a block."""
    return _sweep(members, (), lambda: pb.Sweep(grace_seconds=grace_seconds))


def purge(members: Members, spaces: Collection[bytes], in_use: Callable[[], Iterable[bytes]]) -> int | None:
    """Collects these key spaces with no grace. Returns the number of blocks that went, or None if a store is silent.

    A request that has not been logged yet is spared: by `in_use` for the blocks that it has, and by their time for
    those that it gets from then on.
    """
    links = members.reachable()
    if len(links) < len(members.links) or not spaces:
        return None
    before = survey.block_copies(members, links)  # this also writes them to disk, where they get their time
    started = time.monotonic()
    if not _sweep(members, in_use(), lambda: pb.Sweep(grace_seconds=time.monotonic() - started, spaces=spaces)):
        return None
    return len(before.keys() - survey.block_copies(members, links).keys())


def _sweep(members: Members, spared: Iterable[bytes], last: Callable[[], pb.Sweep]) -> bool:
    links, referenced = members.links.values(), set(spared)

    def mark(link: Link) -> None:
        for part in link.stream("ListReferences", pb.Empty()):
            referenced.update(part.keys)

    def holders() -> dict[bytes, set[str]] | None:
        logs, silent = survey.log_copies(members)
        return None if silent else {id: set(copies) for id, copies in logs.items()}

    for _ in range(_MARKS):  # a log that moves between stores meanwhile may be seen on neither
        if (before := holders()) is None or members.ask(links, mark).errors or (after := holders()) is None:
            return False
        if all(stores & after[id] for id, stores in before.items() if id in after):
            break
    else:
        return False
    keys = list(referenced)

    def parts() -> Iterator[pb.Sweep]:
        for at in range(0, len(keys), _KEYS_PER_MESSAGE):
            yield pb.Sweep(referenced=keys[at : at + _KEYS_PER_MESSAGE])
        yield last()

    return not members.ask(links, lambda link: link.call("SweepBlocks", parts(), BULK_SECONDS)).errors
