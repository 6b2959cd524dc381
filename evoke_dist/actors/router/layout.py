"""Decides which nodes get a store, engines and an HTTP replica. It starts nothing."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from evoke_dist.config import Settings


@dataclass(frozen=True)
class RayNode:
    id: str
    host: str
    cpus: float
    gpus: int  # that the service may use
    is_head: bool


def usable_nodes(listed: Iterable[Mapping[str, Any]], settings: Settings) -> list[RayNode]:
    """`listed` is what `ray.nodes()` returns. The head comes first."""
    nodes = []
    for node in listed:
        if node["Alive"] and settings.labels.items() <= node.get("Labels", {}).items():
            resources = node["Resources"]
            gpus = 0 if settings.device == "cpu" else int(resources.get("GPU", 0))
            gpus, is_head = min(gpus, settings.gpus_per_node or gpus), "node:__internal_head__" in resources
            nodes.append(RayNode(node["NodeID"], node["NodeManagerAddress"], resources.get("CPU", 0), gpus, is_head))
    return sorted(nodes, key=lambda node: (not node.is_head, node.id))


def engines(
    nodes: list[RayNode], settings: Settings, running: Collection[str], draining: Collection[str]
) -> dict[str, RayNode]:
    """By actor name. Within `max_engines`, running engines stay. Those on `draining` nodes do not count against it."""
    possible = {
        f"engine-{node.id}-{index}": node
        for node in nodes
        for index in range(node.gpus // settings.tensor_parallel_size if node.gpus else node.cpus > 0)
    }
    names = sorted(possible, key=lambda name: (name not in running, not possible[name].gpus))
    chosen = [name for name in names if possible[name].id not in draining][: settings.max_engines]
    leaving = [
        name for name in names if possible[name].id in draining and (name in running or not settings.max_engines)
    ]
    return {name: possible[name] for name in chosen + leaving}


def http_replicas(
    nodes: list[RayNode], settings: Settings, running: Collection[str], draining: Collection[str]
) -> dict[str, RayNode]:
    """By actor name. Running replicas stay, unless their node drains and another can take their place."""
    possible = {f"http-{node.id}": node for node in nodes if settings.http_address}
    names = sorted(possible, key=lambda name: (possible[name].id in draining, name not in running))
    return {name: possible[name] for name in names[: settings.http_replicas]}
