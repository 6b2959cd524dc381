"""Checks every store, and mends what other replicas can."""

import time
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

from evoke_dist.serving.inspection.cluster import ANSWER_SECONDS, Cluster
from evoke_dist.store import upkeep
from evoke_dist.store.members import Members
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

_VERIFY_SECONDS = 6 * 3600.0
_RESTART_SECONDS = 300.0
_POLL_SECONDS = 0.5


def verify(cluster: Cluster) -> pb.Verification:
    members = cluster.pool().members
    findings, addresses = _findings(members), members.roster.addresses
    unchecked = [address for id, address in addresses.items() if id not in findings]
    result = pb.Verification(unchecked_stores=[*unchecked, *sorted(members.roster.absent)])
    for id, found in sorted(findings.items()):
        result.blocks, result.logs, store = (
            result.blocks + found.blocks,
            result.logs + found.logs,
            addresses.get(id, id),
        )
        if found.log_file_is_broken:
            result.damage.add(store=store, kind="file", what="logs/data.mdb")
        for key in found.damaged_blocks:
            result.damage.add(store=store, kind="block", what=key.hex())
        for header in found.damaged_logs:
            name = f"{header.log.tenant}/{header.log.name}" if header.log.name else f"the header {header.id.hex()}"
            result.damage.add(store=store, kind="log", what=name)
    return result


def repair(cluster: Cluster) -> pb.Verification:
    """Blocks that were removed come back by rebalancing."""
    members = cluster.pool().members
    addresses = members.roster.addresses  # a broken store may be back before the others have answered
    by_store = _findings(members, removes_damaged_blocks=True)
    if broken := [id for id, found in by_store.items() if found.log_file_is_broken]:
        _await_restart(cluster, broken, addresses)
        checked = {id: found for id, found in by_store.items() if id not in broken}
        by_store = checked | _findings(members, skipped=checked, removes_damaged_blocks=True)
    findings = by_store.values()
    upkeep.repair_damaged_logs(members, [header for found in findings for header in found.damaged_logs])
    if upkeep.repair_logs(members) and members.roster.log_copies > 1 and not members.roster.absent:
        # Each log now has all its replicas, so a header that just one store has damaged is a leftover.
        ids = Counter(header.id for found in findings for header in found.damaged_logs if not header.log.name)
        if leftovers := [id for id, stores in ids.items() if stores == 1]:
            _findings(members, dropped_headers=leftovers)
    cluster.repair_again()
    result = verify(cluster)
    damaged = len(broken) + sum(len(found.damaged_blocks) + len(found.damaged_logs) for found in findings)
    result.repaired = max(damaged - len(result.damage), 0)
    return result


def _await_restart(cluster: Cluster, store_ids: list[str], before: Mapping[str, str]) -> None:
    """A store rebuilds a broken file by itself, and comes back at another address."""
    deadline = time.monotonic() + _RESTART_SECONDS
    while time.monotonic() < deadline and not any(node.errors for node in cluster.nodes()):
        now = cluster.pool().members.roster.addresses
        if len(now) >= len(before) and all(now.get(id) != before.get(id) for id in store_ids):
            return
        time.sleep(_POLL_SECONDS)


def _findings(members: Members, skipped: Container[str] = (), **asked: Any) -> dict[str, store_pb2.Findings]:
    check = store_pb2.Check(**asked)
    links = [link for link in members.reachable(ANSWER_SECONDS) if link.store_id not in skipped]
    return members.ask(links, lambda link: link.call("Verify", check, _VERIFY_SECONDS)).results
