"""Read-only queries that go to many stores of a pool and merge their answers."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from evoke_client.api.results import StoreInfo, TierUse
from evoke_client.errors import DamagedError, EvokeError, UnavailableError
from evoke_dist.store.link import Link
from evoke_dist.store.logs.replicated import ReplicatedLog, newer_shipped_chain
from evoke_dist.store.members import Members
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb

Copies = dict[str, pb.LogHeader]  # the headers of one log's copies, by store id


def describe(members: Members) -> list[StoreInfo]:
    """Returns the tier usage of each store that answers."""
    stores = []
    for link, info in members.reachable().items():
        usage = [TierUse(tier.blocks, tier.used_bytes, tier.limit_bytes) for tier in (info.warm, info.cold, info.logs)]
        stores.append(StoreInfo(link.store_id, link.channel.address, usage[0], usage[1], usage[2], info.damaged_blocks))
    return stores


def log_headers(members: Members, links: Collection[Link], listing: pb.Listing) -> dict[str, list[pb.LogHeader]]:
    """Returns the headers of each store that answers."""
    return members.ask(links, lambda link: list(link.stream("ListLogs", listing))).results


def log_copies(
    members: Members, links: Collection[Link] | None = None, listing: pb.Listing | None = None
) -> tuple[dict[bytes, Copies], int]:
    """Returns the copies of every log, by log id, and the number of stores that did not answer."""
    listed = log_headers(members, members.reachable() if links is None else links, listing or pb.Listing())
    copies: dict[bytes, Copies] = {}
    for store_id, headers in listed.items():
        for header in headers:
            if header.epoch:
                copies.setdefault(header.id, {})[store_id] = header
    return copies, len(members.links) - len(listed) + len(members.roster.absent)


def session_names(members: Members, tenant: str) -> list[str]:
    """Lists no tombstones, so a copy that may have been left behind by a deletion is checked against its group."""
    names = []
    for copies in log_copies(members, listing=pb.Listing(tenant=tenant))[0].values():
        best = newest(copies)
        unsealed = {id for id, header in copies.items() if header.epoch == header.sealed_epoch == best.epoch}
        if unsealed == set(best.replicas) or newest(copies | copies_of(members, best.log)).length:
            names.append(best.log.name)
    return sorted(names)


def expired_logs(members: Members, now: float) -> list[pb.LogName]:
    """A copy may be outdated, so the log's writer must check again."""
    listed = log_copies(members, members.responsive(), pb.Listing(expired_by=now))[0]
    return [newest(copies).log for copies in listed.values()]


def has_log(members: Members, log: pb.LogName) -> bool:
    """Raises if silent stores could have it. A log with a damaged header counts, so that it can be deleted."""
    try:
        recover(members, log)
    except DamagedError:
        return True
    answers = members.ask(_group_links(members, log), lambda link: link.call("GetLogHeader", log))
    if answers.results and newest(answers.results).length:
        return True
    if not members.roster.hides_log(log_id(log), answers.results):
        return False
    if any(isinstance(error, DamagedError) for error in answers.errors.values()):
        return True
    raise UnavailableError(f"cannot tell whether there is a session {log.name!r}: its stores do not answer")


def is_deleted(members: Members, log: pb.LogName) -> bool:
    """Whether the pool has a tombstone of the log."""
    copies = copies_of(members, log)
    return bool(copies) and newest(copies).deleted


def recover(members: Members, log: pb.LogName) -> None:
    """Brings the log back from the object store, if the pool is recovering and lacks it."""
    if members.roster.is_recovering:
        epoch = max((header.epoch for header in copies_of(members, log).values()), default=0)
        if newer_shipped_chain(members.roster, log_id(log), epoch):
            ReplicatedLog(members, log)


def block_copies(members: Members, links: Collection[Link]) -> Counter[bytes]:
    """Counts, for each block, how many of these stores have it."""
    listed = members.ask(
        links, lambda link: [key for part in link.stream("ListBlocks", pb.Empty()) for key in part.keys]
    )
    return Counter(key for keys in listed.results.values() for key in keys)


def stat(members: Members, links: Collection[Link], keys: Sequence[bytes]) -> dict[bytes, dict[str, pb.Location]]:
    """Returns the location of each copy of these blocks, by block key and then by store id."""
    found: dict[bytes, dict[str, pb.Location]] = {}
    for id, answer in members.ask(links, lambda link: link.call("StatBlocks", pb.Keys(keys=keys))).results.items():
        for key, location in zip(keys, answer.locations, strict=True):
            if location.tier:
                found.setdefault(key, {})[id] = location
    return found


def copies_of(members: Members, log: pb.LogName, links: Collection[Link] | None = None) -> Copies:
    if links is None:
        links = _group_links(members, log)
    return members.ask(links, lambda link: link.call("GetLogHeader", log)).results


def read_log(members: Members, tenant: str, name: str, copies: Copies | None = None) -> Iterator[pb.LogEntry]:
    """Reads the newest copy that is reachable and undamaged, without taking the log over."""
    log, links = pb.LogName(tenant=tenant, name=name), members.links
    if not copies:
        recover(members, log)
        copies = copies_of(members, log)
    if not copies or not (best := newest(copies)).epoch:
        raise UnavailableError(f"the log of {name!r} is not on any reachable store")
    *others, last = sorted((id for id in copies if copies[id].epoch == best.epoch), key=lambda id: -copies[id].length)
    for id in others:
        try:
            return iter(list(links[id].stream("ReadLog", log)))
        except (DamagedError, UnavailableError):
            continue
    return links[last].stream("ReadLog", log)


def read_from(members: Members, id: bytes, copies: Copies, start: int = 0) -> list[pb.LogEntry]:
    """Returns the entries from `start` on, as the newest of these copies has them now."""
    epoch = max((header.epoch for header in copies.values()), default=0)
    holders = [store for store, header in copies.items() if epoch and header.epoch == epoch]
    holders.sort(key=lambda store: -copies[store].length)
    failure: EvokeError = UnavailableError(f"the log {id.hex()} is not on any reachable store")
    for link in members.links_to(holders):
        try:
            first, *parts = link.stream("ReadLogFrom", pb.LogRange(id=id, start=start))
            if first.header.epoch >= epoch:  # or else the log has moved away meanwhile
                return [part.entry for part in parts]
        except (DamagedError, UnavailableError) as error:
            failure = error
    raise failure


def newest(copies: Copies) -> pb.LogHeader:
    return max(copies.values(), key=lambda header: (header.epoch, header.length))


def live_logs(members: Members, links: Collection[Link] | None = None) -> list[pb.LogHeader]:
    return [header for header in map(newest, log_copies(members, links)[0].values()) if header.length]


def _group_links(members: Members, log: pb.LogName) -> list[Link]:
    group = members.links_to(members.roster.group(log_id(log)))
    return [link for link in group if link.responsive] or group
