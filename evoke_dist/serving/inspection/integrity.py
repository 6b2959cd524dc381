"""Verifies every store's data, and repairs damage from other replicas."""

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
    findings, addresses = _check_stores(members), members.roster.addresses
    unchecked = [address for id, address in addresses.items() if id not in findings]
    result = pb.Verification(unchecked_stores=[*unchecked, *sorted(members.roster.absent)])
    for id, found in sorted(findings.items()):
        store = addresses.get(id, id)
        result.blocks += found.blocks
        result.logs += found.logs
        if found.log_file_is_broken:
            result.damage.add(store=store, kind="file", what="logs/data.mdb")
        for key in found.damaged_blocks:
            result.damage.add(store=store, kind="block", what=key.hex())
        for header in found.damaged_logs:
            name = f"{header.log.tenant}/{header.log.name}" if header.log.name else f"the header {header.id.hex()}"
            result.damage.add(store=store, kind="log", what=name)
    return result


def repair(cluster: Cluster) -> pb.Verification:
    """Repairs logs, and deletes damaged blocks. Rebalancing then copies those blocks back from other replicas."""
    members = cluster.pool().members
    addresses = members.roster.addresses  # read first: a broken store may restart during the check
    by_store = _check_stores(members, removes_damaged_blocks=True)
    if broken := [id for id, found in by_store.items() if found.log_file_is_broken]:
        _await_restart(cluster, broken, addresses)
        checked = {id: found for id, found in by_store.items() if id not in broken}
        by_store = checked | _check_stores(members, skipped=checked, removes_damaged_blocks=True)
    findings = by_store.values()
    upkeep.repair_damaged_logs(members, [header for found in findings for header in found.damaged_logs])
    if upkeep.repair_logs(members) and members.roster.log_copies > 1 and not members.roster.absent:
        # Every log now has all its replicas, so a damaged header on just one store is an orphan.
        ids = Counter(header.id for found in findings for header in found.damaged_logs if not header.log.name)
        if orphans := [id for id, stores in ids.items() if stores == 1]:
            _check_stores(members, dropped_headers=orphans)
    cluster.repair_again()
    result = verify(cluster)
    damaged = len(broken) + sum(len(found.damaged_blocks) + len(found.damaged_logs) for found in findings)
    result.repaired = max(damaged - len(result.damage), 0)
    return result


def _await_restart(cluster: Cluster, store_ids: list[str], before: Mapping[str, str]) -> None:
    """Waits for stores with a broken log file. Each rebuilds the file itself, and restarts at a new address."""
    deadline = time.monotonic() + _RESTART_SECONDS
    while time.monotonic() < deadline and not any(node.errors for node in cluster.nodes()):
        now = cluster.pool().members.roster.addresses
        if len(now) >= len(before) and all(now.get(id) != before.get(id) for id in store_ids):
            return
        time.sleep(_POLL_SECONDS)


def _check_stores(members: Members, skipped: Container[str] = (), **asked: Any) -> dict[str, store_pb2.Findings]:
    check = store_pb2.Check(**asked)
    links = [link for link in members.reachable(ANSWER_SECONDS) if link.store_id not in skipped]
    return members.ask(links, lambda link: link.call("Verify", check, _VERIFY_SECONDS)).results
