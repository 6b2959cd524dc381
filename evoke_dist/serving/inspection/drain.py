"""Drains a node while the cluster keeps serving. The router moves the data; this starts that and reports progress."""

import time
from collections.abc import Callable, Iterator

from evoke_client.errors import InputError, NotFoundError, UnavailableError
from evoke_dist.serving.inspection.cluster import Cluster, Node
from evoke_dist.store import survey
from evoke_dist.telemetry import journal
from evoke_dist.transport import inspection_pb2 as pb

_POLL_SECONDS = 0.5
_STALL_SECONDS = 600.0
_EMPTY_POLLS = 3  # consecutive empty polls; longer than the router takes to hear from every engine


def drain(cluster: Cluster, request: pb.DrainRequest, awaited: Callable[[], bool]) -> Iterator[pb.DrainProgress]:
    node = _find_node(cluster, request.node)
    if not request.undo:
        serving = cluster.pool().members.roster.serving
        others = [each for each in cluster.nodes() if each.store_id in serving and each.id != node.id]
        if not others or not any(any(each.engines.values()) for each in others):
            missing = "an engine" if others else "a store"
            raise InputError(f"cannot drain {node.host}: no other node would have {missing}")
    cluster.set_draining(node.store_id, not request.undo)
    journal.log_event("drain", f"{node.host} {'is put to use again' if request.undo else 'is being drained'}")
    last, changed_at, empty_polls = None, time.monotonic(), 0
    while not request.undo and empty_polls < _EMPTY_POLLS and awaited():
        node, left = _find_node(cluster, node.id), _remaining(cluster, node)
        if left is not None and left != last:
            last, changed_at = left, time.monotonic()
            yield left
        if left and (left.blocks or left.logs):
            cluster.repair_again()
        empty_polls = empty_polls + 1 if left == pb.DrainProgress() and not node.may_hold_logs else 0
        if node.store_id not in cluster.pool().members.roster.draining:
            raise InputError(f"the drain of {node.host} was undone")
        if time.monotonic() - changed_at > _STALL_SECONDS:
            raise UnavailableError(f"the drain of {node.host} continues, but made no progress in {_STALL_SECONDS:g} s")
        time.sleep(_POLL_SECONDS)


def _find_node(cluster: Cluster, name: str) -> Node:
    def is_named(node: Node) -> bool:
        hosts = {node.host, *(engine.partition(":")[0] for engine in node.engines.values())}
        return name in hosts or node.id.startswith(name) or node.store_id.startswith(name)

    found = [node for node in cluster.nodes() if name and node.id and node.store_id and is_named(node)]
    if not found:
        raise NotFoundError(f"no running node is called {name!r}: `evoke inspect cluster` lists them")
    if len(found) > 1:
        ids = ", ".join(node.store_id[:8] for node in found)
        raise InputError(f"{name!r} matches {len(found)} nodes: give one of {ids}")
    return found[0]


def _remaining(cluster: Cluster, node: Node) -> pb.DrainProgress | None:
    members = cluster.pool().members
    if not (links := [link for link in members.reachable() if link.store_id == node.store_id]):
        return None
    blocks, logs = survey.block_copies(members, links), survey.live_logs(members, links)
    return pb.DrainProgress(blocks=len(blocks), logs=len(logs), requests=node.requests) if links[0].responsive else None
