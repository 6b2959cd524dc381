"""Checks every store, and mends what other replicas can."""

import contextlib
from collections import Counter
from typing import Any

from evoke_dist.errors import EvokeError
from evoke_dist.serving.inspection.cluster import ANSWER_SECONDS, Cluster
from evoke_dist.store import upkeep
from evoke_dist.store.members import Members
from evoke_dist.store.replicated_log import ReplicatedLog
from evoke_dist.transport import inspection_pb2 as pb
from evoke_dist.transport import store_pb2

_VERIFY_SECONDS = 6 * 3600.0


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
        for key in found.damaged_blocks:
            result.damage.add(store=store, kind="block", what=key.hex())
        for header in found.damaged_logs:
            name = f"{header.log.tenant}/{header.log.name}" if header.log.name else f"the header {header.id.hex()}"
            result.damage.add(store=store, kind="log", what=name)
    return result


def repair(cluster: Cluster) -> pb.Verification:
    """Opening a log copies it anew to a replica that is damaged. Blocks that were removed come back by rebalancing."""
    members = cluster.pool().members
    findings = _findings(members, removes_damaged_blocks=True).values()
    for header in [header for found in findings for header in found.damaged_logs if header.log.name]:
        with contextlib.suppress(EvokeError):  # it is then still listed
            ReplicatedLog(members, header.log)
    if upkeep.repair_logs(members) and members.roster.log_copies > 1 and not members.roster.absent:
        # Each log now has all its replicas, so a header that just one store has damaged is a leftover.
        ids = Counter(header.id for found in findings for header in found.damaged_logs if not header.log.name)
        if leftovers := [id for id, stores in ids.items() if stores == 1]:
            _findings(members, dropped_headers=leftovers)
    cluster.repair_again()
    result = verify(cluster)
    result.repaired = max(sum(len(f.damaged_blocks) + len(f.damaged_logs) for f in findings) - len(result.damage), 0)
    return result


def _findings(members: Members, **asked: Any) -> dict[str, store_pb2.Findings]:
    check = store_pb2.Check(**asked)
    return members.ask(
        members.reachable(ANSWER_SECONDS), lambda link: link.call("Verify", check, _VERIFY_SECONDS)
    ).results
