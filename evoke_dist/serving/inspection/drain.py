"""Empties a node while the cluster goes on. The router's upkeep does the moving: this begins it, and watches."""

import time
from collections.abc import Callable, Iterator

from evoke_dist.errors import InputError, NotFoundError, UnavailableError
from evoke_dist.serving.inspection.cluster import Cluster, Node
from evoke_dist.store import survey
from evoke_dist.telemetry import journal
from evoke_dist.transport import inspection_pb2 as pb

_POLL_SECONDS = 0.5
_STALL_SECONDS = 600.0
_CALM_POLLS = 3  # longer than the router takes to hear from every engine


def drain(cluster: Cluster, request: pb.DrainRequest, awaited: Callable[[], bool]) -> Iterator[pb.DrainProgress]:
    node = _find(cluster, request.node)
    if not request.undo:
        serving = cluster.pool().members.roster.serving
        others = [each for each in cluster.nodes() if each.store_id in serving and each.id != node.id]
        if not others or not any(any(each.engines.values()) for each in others):
            raise InputError(
                f"cannot drain {node.host}: no other node would have {'an engine' if others else 'a store'}"
            )
    cluster.set_draining(node.store_id, not request.undo)
    journal.tell("drain", f"{node.host} {'is put to use again' if request.undo else 'is being drained'}")
    last, changed_at, calm = None, time.monotonic(), 0
    while not request.undo and calm < _CALM_POLLS and awaited():
        node, left = _find(cluster, node.id), _left(cluster, node)
        if left is not None and left != last:
            last, changed_at = left, time.monotonic()
            yield left
        if left and (left.blocks or left.logs):
            cluster.repair_again()
        calm = calm + 1 if left == pb.DrainProgress() and not node.may_hold_logs else 0
        if node.store_id not in cluster.pool().members.roster.draining:
            raise InputError(f"the drain of {node.host} was undone")
        if time.monotonic() - changed_at > _STALL_SECONDS:
            raise UnavailableError(f"the drain of {node.host} has not moved for {_STALL_SECONDS:g} s, and goes on")
        time.sleep(_POLL_SECONDS)


def _find(cluster: Cluster, name: str) -> Node:
    def is_named(node: Node) -> bool:
        hosts = {node.host, *(engine.partition(":")[0] for engine in node.engines.values())}
        return name in hosts or node.id.startswith(name) or node.store_id.startswith(name)

    found = [node for node in cluster.nodes() if name and node.id and node.store_id and is_named(node)]
    if not found:
        raise NotFoundError(f"no running node is called {name!r}: `evoke inspect cluster` lists them")
    if len(found) > 1:
        raise InputError(
            f"{name!r} fits {len(found)} nodes: give one of {', '.join(node.store_id[:8] for node in found)}"
        )
    return found[0]


def _left(cluster: Cluster, node: Node) -> pb.DrainProgress | None:
    members = cluster.pool().members
    if not (links := [link for link in members.reachable() if link.store_id == node.store_id]):
        return None
    blocks, logs = survey.block_copies(members, links), survey.live_logs(members, links)
    return pb.DrainProgress(blocks=len(blocks), logs=len(logs), requests=node.requests) if links[0].responsive else None
