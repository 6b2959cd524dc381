"""Questions put to every store of a pool."""

from collections.abc import Iterator

from evoke_dist.errors import UnavailableError
from evoke_dist.results import StoreInfo, TierUse
from evoke_dist.store.members import Members
from evoke_dist.store.placement import log_id
from evoke_dist.transport import store_pb2 as pb


def describe(members: Members) -> list[StoreInfo]:
    """The stores that answer."""
    links = members.links
    found: dict[str, pb.Description] = members.ask(
        links.values(), lambda link: link.call("Describe", pb.Empty())
    ).results
    return [
        StoreInfo(
            id, links[id].channel.address, _use(store.warm), _use(store.cold), _use(store.logs), store.damaged_blocks
        )
        for id, store in sorted(found.items())
    ]


def log_copies(members: Members) -> tuple[dict[bytes, dict[str, pb.LogHeader]], int]:
    """Each log's headers by store, and the number of stores that did not answer."""
    answers = members.ask(members.links.values(), lambda link: list(link.stream("ListLogs", pb.Empty())))
    copies: dict[bytes, dict[str, pb.LogHeader]] = {}
    for store_id, headers in answers.results.items():
        for header in headers:
            if header.epoch:
                copies.setdefault(log_id(header.log), {})[store_id] = header
    return copies, len(answers.errors) + len(members.roster.absent)


def read_log(members: Members, tenant: str, name: str) -> Iterator[pb.LogEntry]:
    """The entries of the newest copy that answers, without taking the log over."""
    log, links = pb.LogName(tenant=tenant, name=name), members.links
    asked = members.ranked(log_id(log)) or links.values()
    headers: dict[str, pb.LogHeader] = members.ask(asked, lambda link: link.call("GetLogHeader", log)).results
    if not headers or not (best := newest(headers)).epoch:
        raise UnavailableError(f"no store that answers has the log of {name!r}")
    return links[next(id for id, header in headers.items() if header is best)].stream("ReadLog", log)


def newest(copies: dict[str, pb.LogHeader]) -> pb.LogHeader:
    return max(copies.values(), key=lambda header: (header.epoch, header.length))


def live_logs(members: Members) -> list[pb.LogHeader]:
    return [header for header in map(newest, log_copies(members)[0].values()) if header.length]


def _use(tier: pb.TierUse) -> TierUse:
    return TierUse(tier.blocks, tier.used_bytes, tier.limit_bytes)
