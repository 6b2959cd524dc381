"""What inspection needs from the router, and the description of the cluster that it builds from that."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from evoke_client.api.calls import Call
from evoke_client.api.requests import Identity
from evoke_client.api.results import EngineInfo, SessionSnapshot
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.serving.access import Access
from evoke_dist.store import survey
from evoke_dist.store.link import Link
from evoke_dist.store.members import Members
from evoke_dist.store.objects import bucket
from evoke_dist.store.pool import StorePool
from evoke_dist.store.shipping.shipper import Status
from evoke_dist.telemetry.counters import Counters
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

T = TypeVar("T")

ANSWER_SECONDS = 2.0
TIERS = ("hot", "warm", "cold", "recomputed")


@dataclass(frozen=True)
class Node:
    """A node as of the router's last round. Its id is empty if Ray no longer knows it."""

    id: str
    host: str
    store_id: str
    engines: Mapping[str, str] = field(default_factory=dict)  # each actor's name, and its engine's once ready
    requests: int = 0
    errors: tuple[str, ...] = ()
    may_hold_logs: bool = True


class Cluster(Protocol):
    """Answers from engines are keyed by the actor's name. An engine that does not answer in time is left out."""

    access: Access
    counters: Counters  # the router's own
    set_draining: Callable[[str, bool], None]  # takes a store's id
    repair_again: Callable[[], None]  # repairs and rebalances the pool once more, unless that is in progress
    delete_jobs: Callable[[str], int]  # takes a tenant, and returns how many it had
    find_jobs: Callable[[], None]  # has the job board load those that it does not know

    def errors(self) -> list[str]: ...

    def shipping(self) -> Status | None: ...

    def require_recovered(self, is_wanted: Callable[[store_pb2.LogName], bool]) -> None:
        """Raises while such a log is only in the object store."""

    def pool(self) -> StorePool: ...

    def nodes(self) -> list[Node]: ...

    def engine_of(self, session: Identity) -> str | None: ...

    def call(self, call: Call[T]) -> T: ...

    def engine_infos(self) -> dict[str, EngineInfo]: ...

    def snapshots(self, sessions: list[Identity]) -> dict[str, dict[Identity, SessionSnapshot]]: ...

    def forget_stale(self) -> bool:
        """Has each engine drop its outdated sessions and its buffers. Returns whether all have."""

    def keys_in_use(self) -> list[BlockKey]: ...

    def key_prefixes(self, tenants: list[str]) -> dict[bytes, str]:
        """Returns the tenant of each key prefix that the engines use."""


def describe(cluster: Cluster, brief: bool) -> pb.Cluster:
    pool = cluster.pool()
    reachable, engines = pool.members.reachable(ANSWER_SECONDS), cluster.engine_infos()
    blocks = Counter[bytes]()
    if not brief:  # listing the blocks writes the warm ones to disk, so the tiers are measured again after it
        blocks = survey.block_copies(pool.members, reachable)
        reachable = pool.members.reachable(ANSWER_SECONDS, retry=False)
    stores = {link.store_id: description for link, description in reachable.items()}
    described = pb.Cluster(nodes=[_node(node, pool.members, stores, engines) for node in cluster.nodes()])
    uses = [use for node in described.nodes for use in (*(each.hot for each in node.engines), *node.store.tiers)]
    for name in ("hot", "warm", "cold", "logs"):
        fields = ("used_bytes", "limit_bytes", "blocks")
        described.tiers.add(name=name, **{f: sum(getattr(use, f) for use in uses if use.name == name) for f in fields})
    counters = Counter[str]()
    for engine in engines.values():
        counters.update(engine.counters)
    described.counters.update(counters)
    described.router_counters.update(cluster.counters.counts() | bucket.REQUESTS.counts())
    described.errors.extend(cluster.errors())
    if shipping := cluster.shipping():
        described.object_store.CopyFrom(pb.ObjectStore(**dataclasses.asdict(shipping)))
    if needed := sum(counters[f"blocks/{tier}"] for tier in TIERS):
        described.hit_rates.update({tier: counters[f"blocks/{tier}"] / needed for tier in TIERS})
    token_seconds = counters["work/prefill_seconds"] / max(counters["work/prefilled_tokens"], 1)
    described.saved_seconds = counters["work/restored_tokens"] * token_seconds - counters["work/restore_seconds"]
    roster = pool.members.roster
    described.replicas = min(roster.replicas, len(roster.serving) + len(roster.absent))
    if not brief:
        _count_missing(described, blocks, pool.members, list(reachable))
        described.tenants.extend(_tenants(cluster, pool, list(reachable)))
    return described


def _tenants(cluster: Cluster, pool: StorePool, links: list[Link]) -> Iterator[pb.Tenant]:
    names, cold_bytes = sorted(cluster.access.tenants), Counter[str]()
    sizes = pool.members.ask(links, lambda link: link.call("MeasureSpaces", store_pb2.Empty())).results.values()
    for prefix, name in cluster.key_prefixes(names).items():
        cold_bytes[name] += sum(store.used_bytes.get(prefix.hex(), 0) for store in sizes)
    for name in names:
        quota_bytes, own_bytes = cluster.access.quotas_bytes.get(name), cold_bytes.get(name)
        yield pb.Tenant(name=name, stored_bytes=pool.stored_bytes(name), quota_bytes=quota_bytes, cold_bytes=own_bytes)


def _count_missing(described: pb.Cluster, blocks: Counter[bytes], members: Members, links: list[Link]) -> None:
    wanted = described.replicas
    described.missing_block_replicas = sum(max(wanted - n, 0) for n in blocks.values())
    for copies in survey.log_copies(members, links)[0].values():
        if (newest := survey.newest(copies)).length:
            described.missing_log_replicas += max(wanted - sum(h.epoch == newest.epoch for h in copies.values()), 0)


def _node(
    node: Node, members: Members, stores: dict[str, store_pb2.Description], engines: dict[str, EngineInfo]
) -> pb.Node:
    store = pb.Store(id=node.store_id, address=members.roster.addresses.get(node.store_id, ""))
    if found := stores.get(node.store_id):
        store.answers, store.damaged_blocks = True, found.damaged_blocks
        for name, use in (("warm", found.warm), ("cold", found.cold), ("logs", found.logs)):
            store.tiers.add(name=name, used_bytes=use.used_bytes, limit_bytes=use.limit_bytes, blocks=use.blocks)
    own = [
        _engine(engines[actor]) if actor in engines else pb.Engine(name=name) for actor, name in node.engines.items()
    ]
    parts = [(node.store_id, store.answers), *((engine.name, engine.answers) for engine in own)]
    if not node.id:
        state = "lost"
    elif any(known and not answers for known, answers in parts):
        state = "failed" if node.errors else "not answering"
    elif node.store_id in members.roster.draining:
        busy = node.may_hold_logs or node.requests or (found and found.cold.blocks)
        state = "draining" if busy else "drained"
    else:
        state = "failed" if node.errors else "up" if all(answers for _, answers in parts) else "starting"
    return pb.Node(id=node.id, host=node.host, state=state, store=store, engines=own, errors=node.errors)


def _engine(info: EngineInfo) -> pb.Engine:
    same = ("name", "model", "device", "dtype", "kernels", "leases", "queued_requests", "resident_bytes", "counters")
    used_bytes, limit_bytes = (each * info.kv_bytes_per_token for each in (info.hot_tokens, info.hot_capacity_tokens))
    return pb.Engine(
        answers=True,
        hot=pb.TierUse(name="hot", used_bytes=used_bytes, limit_bytes=limit_bytes),
        transports=info.moved_bytes,
        **{name: getattr(info, name) for name in same},
    )
