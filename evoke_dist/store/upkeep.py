"""Keeping the pool whole: blocks and logs on the stores that should have them, and nothing that no log refers to."""

import itertools
import logging
from collections import defaultdict

from evoke_dist.blocks.keys import BlockKey
from evoke_dist.errors import EvokeError
from evoke_dist.store import placement, survey
from evoke_dist.store.link import BULK_SECONDS, Link
from evoke_dist.store.members import Members
from evoke_dist.store.replicated_log import ReplicatedLog
from evoke_dist.store.tiers import Tiers
from evoke_dist.transport import store_pb2 as pb

_KEYS_PER_ROUND = 1024
_BLOCKS_PER_WRITE = 8
_KEYS_PER_MESSAGE = 10_000
_log = logging.getLogger(__name__)


def rebalance_blocks(tiers: Tiers, store_id: str, members: Members) -> bool:
    """Run by each store. It sends its blocks to their replicas, and drops those that it should not have once they
    are all there. Returns whether that is done.
    """
    links, replicas = members.links, members.roster.replicas
    keys, done = tiers.saved_keys(), store_id in links
    for start in range(0, len(keys) if done else 0, _KEYS_PER_ROUND):
        shares, foreign = defaultdict[Link, list[BlockKey]](list), set()
        for key in keys[start : start + _KEYS_PER_ROUND]:
            homes = placement.ranked(key, links)[:replicas]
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
    logs, silent = survey.log_copies(members)
    done = silent == len(members.roster.absent) and silent < members.roster.log_copies
    for id, copies in logs.items() if done else ():
        newest = survey.newest(copies)
        holders = {store for store, header in copies.items() if header.epoch == newest.epoch}
        homes = set(placement.ranked(id, members.links)[: members.roster.replicas])
        try:
            if newest.length and not holders == homes == set(newest.replicas):
                ReplicatedLog(members, newest.log, replicas=len(homes))
            elif holders == set(newest.replicas):
                for stale in copies.keys() - holders:
                    members.links[stale].call("DropLog", pb.Seal(log=newest.log, epoch=newest.epoch))
        except EvokeError as error:
            _log.warning("the log of %r was not repaired: %s", newest.log.name, error)
            done = False
    return done


def collect(members: Members, grace_seconds: float) -> bool:
    """Marks from the logs, then sweeps. Not while a store is silent: it may hold the only log that needs a block."""
    links, referenced = members.links.values(), set[bytes]()

    def mark(link: Link) -> None:
        for part in link.stream("ListReferences", pb.Empty()):
            referenced.update(part.keys)

    if members.roster.absent or members.ask(links, mark).errors:
        return False
    keys = list(referenced)

    def sweep(link: Link) -> None:
        parts = (
            pb.Sweep(referenced=keys[at : at + _KEYS_PER_MESSAGE]) for at in range(0, len(keys), _KEYS_PER_MESSAGE)
        )
        link.call("SweepBlocks", itertools.chain(parts, [pb.Sweep(grace_seconds=grace_seconds)]), BULK_SECONDS)

    return not members.ask(links, sweep).errors
