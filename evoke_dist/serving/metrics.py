"""Prometheus metrics of the cluster and of the HTTP server. docs/operations.md lists them."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evoke_dist.serving.inspection.cluster import TIERS
from evoke_dist.telemetry.counters import BUCKETS_SECONDS, FAST_PATHS, Counters
from evoke_dist.transport import inspection_pb2 as pb

_COUNTERS = {  # the engine's counter -> the metric's name and help text
    "blocks/recomputed": ("recomputed_blocks", "Blocks that were lost, and had to be computed again."),
    "store/unstored_blocks": ("unstored_blocks", "New blocks that no store took."),
    "prefetch/staged": ("prefetched_blocks", "Blocks that were prefetched to an engine's host."),
    "prefetch/used": ("prefetch_hits", "Prefetched blocks that a later turn used."),
    "work/prefilled_tokens": ("prefilled_tokens", "Tokens that were prefilled."),
    "work/restored_tokens": ("restored_tokens", "Tokens whose KV was copied back into the hot tier."),
    "work/generated_tokens": ("generated_tokens", "Tokens that were generated."),
    "work/prefill_seconds": ("prefill_seconds", "Time that requests spent on prefill."),
}
_LABELLED = {
    "blocks": ("needed_blocks", "Blocks that were needed, by where they were found.", "tier", TIERS),
    "evictions": ("evictions", "Blocks that left the hot tier.", "reason", ("budget", "pool", "released", "asked")),
    "requests": (
        "requests",
        "Requests that have ended.",
        "outcome",
        ("done", "refused", "cancelled", "failed", "rerouted"),
    ),
}
_ROUTER_COUNTERS = {
    "requests/abandoned": ("abandoned_requests", "Requests that failed after all their attempts."),
    "jobs/retried": ("job_retries", "Attempts at a job that failed, and were followed by another."),
}
_ROUTER_OUTCOMES = {
    "jobs": ("Jobs that have ended.", ("done", "failed", "cancelled")),
    "collections": ("Garbage collections of unused blocks.", ("done", "failed")),
}
_HISTOGRAMS = {
    "restore_seconds": "Time spent restoring, for each request that restored anything.",
    "first_token_seconds": "Time from when an engine receives a question to the reply's first token.",
}
_TIER_GAUGES = (("tier_bytes", "used_bytes", "in use"), ("tier_limit_bytes", "limit_bytes", "allowed"))


def exposition(cluster: pb.Cluster) -> bytes:
    return generate_latest(_ClusterCollector(cluster))


class HttpMetrics(Collector):
    """ASGI middleware that counts and times requests. Labels are route templates, never the paths that clients send."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app, self._routes = app, [route for route in routes if isinstance(route, Route)]
        self._responses = Counter({(route.path, "200"): 0 for route in self._routes})
        self._seconds = {route.path: Counters() for route in self._routes} | {"other": Counters()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        route = next((each.path for each in self._routes if each.path_regex.match(scope["path"])), "other")
        began = time.monotonic()

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses[route, str(message["status"])] += 1
            await send(message)

        try:
            await self._app(scope, receive, send_and_count)
        finally:
            self._seconds[route].observe("http_request_seconds", time.monotonic() - began)

    def exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield _counter("http_requests", "HTTP requests that got a status.", ["route", "status"], self._responses.copy())
        seconds = {route: counters.counts() for route, counters in self._seconds.items()}
        yield _histogram("http_request_seconds", "Time until an HTTP response has ended.", "route", seconds)


@dataclass
class _ClusterCollector(Collector):
    cluster: pb.Cluster

    def collect(self) -> Iterator[Metric]:
        engines = {e.name: e for node in self.cluster.nodes for e in node.engines if e.answers}
        yield from self._engine_metrics(engines)
        yield from self._node_metrics({_label(node): node for node in self.cluster.nodes})
        if self.cluster.HasField("object_store"):
            yield from _object_store_metrics(self.cluster.object_store)
            by_engine = {name: engine.counters for name, engine in engines.items()}
            yield _object_requests(by_engine | {"router": self.cluster.router_counters})
        router = self.cluster.router_counters
        for counter, (name, text) in _ROUTER_COUNTERS.items():
            yield _counter(name, text, [], {(): router.get(counter, 0)})
        for name, (text, outcomes) in _ROUTER_OUTCOMES.items():
            yield _counter(name, text, ["outcome"], {(each,): router.get(f"{name}/{each}", 0) for each in outcomes})
        rates, counters = self.cluster.hit_rates, self.cluster.counters
        shares = {(tier,): rates[tier] for tier in TIERS if tier in rates}
        yield _gauge("hit_ratio", "Of all the blocks needed so far, the share found in each tier.", ["tier"], shares)
        precision = counters.get("prefetch/used", 0) / max(counters.get("prefetch/staged", 0), 1)
        yield _gauge("prefetch_precision", "The share of prefetched blocks that were used.", [], {(): precision})

    def _engine_metrics(self, engines: dict[str, pb.Engine]) -> Iterator[Metric]:
        for counter, (name, text) in _COUNTERS.items():
            yield _counter(name, text, ["engine"], {(key,): e.counters.get(counter, 0) for key, e in engines.items()})
        for family, (name, text, label, values) in _LABELLED.items():
            counts = {(key, v): e.counters.get(f"{family}/{v}", 0) for key, e in engines.items() for v in values}
            yield _counter(name, text, ["engine", label], counts)
        for name, text in _HISTOGRAMS.items():
            yield _histogram(name, text, "engine", {key: engine.counters for key, engine in engines.items()})
        off = {(key, path): e.counters.get(f"disabled/{path}", 0) for key, e in engines.items() for path in FAST_PATHS}
        text = "Whether a fast path failed its check when the engine started."
        yield _gauge("fast_path_disabled", text, ["engine", "path"], off)
        moved = Counter[tuple[str, ...]]()
        for key, engine in engines.items():
            for transport, size_bytes in engine.transports.items():
                moved[key, transport.partition(" (")[0]] += size_bytes  # without the reason for a fallback
        text = "Bytes moved between an engine and the stores."
        yield _counter("transport_bytes", text, ["engine", "transport"], moved)
        for name, field, text in (
            ("queue_depth", "queued_requests", "Requests waiting for their session, or for space in the hot tier."),
            ("leases", "leases", "Requests that hold a reservation in the hot tier."),
        ):
            yield _gauge(name, text, ["engine"], {(key,): getattr(engine, field) for key, engine in engines.items()})

    def _node_metrics(self, nodes: dict[str, pb.Node]) -> Iterator[Metric]:
        for name, field, text in _TIER_GAUGES:
            sizes = Counter[tuple[str, ...]]()
            for key, node in nodes.items():
                for use in (*(engine.hot for engine in node.engines if engine.answers), *node.store.tiers):
                    sizes[key, use.name] += getattr(use, field)
            yield _gauge(name, f"Bytes {text} in each tier.", ["node", "tier"], sizes)
        damaged = {(key,): node.store.damaged_blocks for key, node in nodes.items() if node.store.answers}
        yield _counter("damaged_blocks", "Blocks that failed their checksum, and were removed.", ["node"], damaged)
        up = {(key,): node.state in ("up", "draining", "drained") for key, node in nodes.items()}
        yield _gauge("node_up", "Whether a node's store and engines answer.", ["node"], up)


def _object_store_metrics(it: pb.ObjectStore) -> Iterator[Metric]:
    lags = {("logs",): it.log_lag_seconds, ("blocks",): it.block_lag_seconds}
    yield _gauge("object_store_lag_seconds", "How far the object store is behind the pool.", ["kind"], lags)
    yield _gauge("object_store_bytes", "Bytes of blocks in the object store.", [], {(): it.used_bytes})
    yield _gauge("object_store_missing_logs", "Logs that the pool has yet to bring back.", [], {(): it.missing_logs})


def _object_requests(counters: Mapping[str, Mapping[str, float]]) -> Metric:
    kinds = itertools.product(counters, ("logs", "blocks", "owners"))
    counts = {(process, kind): counters[process].get(f"object_requests/{kind}", 0) for process, kind in kinds}
    metric: Metric = _counter("object_store_requests", "Requests to the object store.", ["process", "kind"], counts)
    return metric


def _label(node: pb.Node) -> str:
    """Includes the store's id, which survives restarts and distinguishes nodes on the same host."""
    return f"{node.host}/{(node.store.id or node.id)[:8]}"


def _histogram(name: str, text: str, label: str, counters: Mapping[str, Mapping[str, float]]) -> Metric:
    histogram = HistogramMetricFamily(f"evoke_{name}", text, labels=[label])
    for key, counts in counters.items():
        sums = itertools.accumulate(counts.get(f"{name}/{bound}", 0) for bound in BUCKETS_SECONDS)
        buckets = list(zip(map(floatToGoString, BUCKETS_SECONDS), sums, strict=True))
        histogram.add_metric([key], buckets, counts.get(f"{name}/sum", 0))
    return histogram


def _metric(kind: Callable[..., Any], name: str, text: str, labels: list[str], values: Mapping[Any, float]) -> Any:
    family = kind(f"evoke_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


_counter, _gauge = partial(_metric, CounterMetricFamily), partial(_metric, GaugeMetricFamily)
