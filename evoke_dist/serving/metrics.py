"""The cluster's description in Prometheus's format. docs/operations.md lists the metrics."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from evoke_dist.serving.inspection.cluster import TIERS
from evoke_dist.telemetry.counters import BUCKETS_SECONDS
from evoke_dist.transport import inspection_pb2 as pb

_COUNTERS = {  # each engine's, by the name of its tally
    "blocks/recomputed": ("recomputed_blocks", "Blocks that were lost, and had to be computed again."),
    "prefetch/staged": ("prefetched_blocks", "Blocks that were staged on an engine's host."),
    "prefetch/used": ("prefetch_hits", "Staged blocks that a turn went on to use."),
    "work/prefilled_tokens": ("prefilled_tokens", "Tokens that went through the model in chunks."),
    "work/restored_tokens": ("restored_tokens", "Tokens whose KV was copied back into the hot tier."),
    "work/generated_tokens": ("generated_tokens", "Tokens of replies."),
    "work/prefill_seconds": ("prefill_seconds", "Time that requests spent on prefill."),
}
_LABELLED = {
    "blocks": ("needed_blocks", "Blocks that were needed, by where they were found.", "tier", TIERS),
    "evictions": ("evictions", "Blocks that left the hot tier.", "reason", ("budget", "pool", "released", "asked")),
    "requests": ("requests", "Requests that have ended.", "outcome", ("done", "refused", "cancelled", "failed")),
}
_HISTOGRAMS = {
    "restore_seconds": "Time spent restoring, for each request that restored anything.",
    "first_token_seconds": "From an engine's getting a question to the reply's first token.",
}


def exposition(cluster: pb.Cluster) -> bytes:
    (registry := CollectorRegistry()).register(_Described(cluster))
    return generate_latest(registry)


@dataclass(eq=False)
class _Described(Collector):
    cluster: pb.Cluster

    def collect(self) -> Iterator[Metric]:
        yield from self._of_engines({e.name: e for node in self.cluster.nodes for e in node.engines if e.answers})
        yield from self._of_nodes({_label(node): node for node in self.cluster.nodes})
        rates, counters = self.cluster.hit_rates, self.cluster.counters
        shares = {(tier,): rates[tier] for tier in TIERS if tier in rates}
        yield _gauge("hit_ratio", "Of all the blocks needed so far, the share found in each tier.", ["tier"], shares)
        precision = counters.get("prefetch/used", 0) / max(counters.get("prefetch/staged", 0), 1)
        yield _gauge("prefetch_precision", "Of all the blocks staged so far, the share used.", [], {(): precision})

    def _of_engines(self, engines: dict[str, pb.Engine]) -> Iterator[Metric]:
        for tally, (name, text) in _COUNTERS.items():
            yield _counter(name, text, ["engine"], {(own,): e.counters.get(tally, 0) for own, e in engines.items()})
        for family, (name, text, label, values) in _LABELLED.items():
            counts = {(own, v): e.counters.get(f"{family}/{v}", 0) for own, e in engines.items() for v in values}
            yield _counter(name, text, ["engine", label], counts)
        for name, text in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"evoke_{name}", text, labels=["engine"])
            for own, engine in engines.items():
                sums = itertools.accumulate(engine.counters.get(f"{name}/{bound}", 0) for bound in BUCKETS_SECONDS)
                buckets = list(zip(map(floatToGoString, BUCKETS_SECONDS), sums, strict=True))
                histogram.add_metric([own], buckets, engine.counters.get(f"{name}/sum", 0))
            yield histogram
        moved = Counter[tuple[str, ...]]()
        for own, engine in engines.items():
            for transport, size_bytes in engine.transports.items():
                moved[own, transport.partition(" (")[0]] += size_bytes  # without the reason for a fallback
        yield _counter(
            "transport_bytes", "Bytes moved between an engine and the stores.", ["engine", "transport"], moved
        )
        for name, field, text in (
            ("queue_depth", "queued_requests", "Requests that wait for their session, or for room in the hot tier."),
            ("leases", "leases", "Requests that hold room in the hot tier."),
        ):
            yield _gauge(name, text, ["engine"], {(own,): getattr(engine, field) for own, engine in engines.items()})

    def _of_nodes(self, nodes: dict[str, pb.Node]) -> Iterator[Metric]:
        for name, field, text in (
            ("tier_bytes", "used_bytes", "in use"),
            ("tier_limit_bytes", "limit_bytes", "allowed"),
        ):
            sizes = Counter[tuple[str, ...]]()
            for own, node in nodes.items():
                for use in (*(engine.hot for engine in node.engines if engine.answers), *node.store.tiers):
                    sizes[own, use.name] += getattr(use, field)
            yield _gauge(name, f"Bytes {text} in each tier.", ["node", "tier"], sizes)
        damaged = {(own,): node.store.damaged_blocks for own, node in nodes.items() if node.store.answers}
        yield _counter("damaged_blocks", "Blocks that failed their checksum, and were removed.", ["node"], damaged)
        up = {(own,): node.state in ("up", "draining", "drained") for own, node in nodes.items()}
        yield _gauge("node_up", "Whether a node's store and engines answer.", ["node"], up)


def _label(node: pb.Node) -> str:
    """A store's id outlasts restarts, and tells apart nodes that share a host."""
    return f"{node.host}/{(node.store.id or node.id)[:8]}"


def _counter(name: str, text: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    return _filled(CounterMetricFamily(f"evoke_{name}", text, labels=labels), values)


def _gauge(name: str, text: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"evoke_{name}", text, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
