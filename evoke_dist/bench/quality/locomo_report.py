"""Reports LoCoMo results as a table with targets, as JSON, and as a plot of F1 against KV size."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evoke_dist.bench.quality.locomo_data import CATEGORIES
from evoke_dist.bench.report import Bar, Report, figure

_RESAMPLES = 2000
_CODEC_BARS = {"int8": (1.8, 0.01), "int4": (3.3, 0.03)}  # (minimum compression ratio, maximum loss of F1)
_COMPRESSION = 6


class Contender(NamedTuple):
    policy: str
    budget: int | None
    codec: str


@dataclass(frozen=True)
class Answer:
    id: str  # a hash of every input that affects the answer
    policy: str
    budget: int | None
    codec: str
    conversation: str
    category: str
    question: str
    answer: str
    f1: float
    peak_bytes: int
    stored_bytes: float  # per token of the conversation; 0 if it was already stored
    timed: bool  # whether it ran alone on the engine
    first_token_seconds: float
    decode_seconds: float
    decoded_tokens: int


def write(output: Path, title: str, answers: Sequence[Answer]) -> Report:
    groups = defaultdict[Contender, list[Answer]](list)
    for answer in answers:
        groups[Contender(answer.policy, answer.budget, answer.codec)].append(answer)
    results = {contender: _summary(group) for contender, group in groups.items()}
    report = Report(f"{title}. In brackets: the 95% interval, by bootstrap.", bars=list(_bars(results)))
    for contender, result in results.items():
        scores = {name: "{mean:.3f} ({low:.2f}-{high:.2f})".format(**each) for name, each in result["f1"].items()}
        speeds = {"first token, ms": round(1000 * result["first_token_seconds"])}
        speeds["tokens/s"] = round(result["decode_rate"], 1)
        named = contender._asdict() | {"budget": contender.budget or "window"}
        report.rows.append(named | scores | {"peak KV, MB": round(result["peak_kv_bytes"] / 1e6, 1)} | speeds)
    listed = [contender._asdict() | result for contender, result in results.items()]
    (output / "results.json").write_text(json.dumps(report.as_json() | {"results": listed}, indent=1))
    _plot(output / "quality.png", results)
    return report


def _summary(answers: list[Answer]) -> dict[str, Any]:
    categories = ("all", *CATEGORIES.values())
    scores = {name: [each.f1 for each in answers if name in ("all", each.category)] for name in categories}
    timed = [each for each in answers if each.timed] or answers
    stored = [each.stored_bytes for each in answers if each.stored_bytes]
    return {
        "f1": {name: _interval(values) for name, values in scores.items() if values},
        "peak_kv_bytes": max(each.peak_bytes for each in answers),
        "stored_bytes_per_token": statistics.mean(stored) if stored else None,
        "first_token_seconds": statistics.median(each.first_token_seconds for each in timed),
        "decode_rate": sum(each.decoded_tokens for each in timed) / (sum(each.decode_seconds for each in timed) or 1),
    }


def _interval(values: list[float]) -> dict[str, float]:
    means = np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))).mean(axis=1)
    low, high = np.quantile(means, (0.025, 0.975))
    return {"mean": statistics.mean(values), "low": float(low), "high": float(high), "questions": len(values)}


def _bars(results: dict[Contender, dict[str, Any]]) -> Iterator[Bar]:
    """Yields the targets that can be checked with the configurations in this run."""

    def score(contender: Contender, category: str = "all") -> float:
        return max(float(results[contender]["f1"][category]["mean"]), 1e-9)

    full = Contender("full", None, "raw")
    for ours, result in results.items():
        at, raw = f"at {ours.budget}", ours._replace(codec="raw")
        others = (ours._replace(policy=name) for name in ("window", "streaming", "h2o", "epicache"))
        baselines = {other.policy: other for other in others if other in results}
        if ours.policy == "evoke" and ours != raw and raw in results:
            smaller, loss = _CODEC_BARS[ours.codec]
            yield Bar(f"F1 lost to {ours.codec} {at}", score(raw) - score(ours), loss, at_least=False)
            if all(sizes := [results[each]["stored_bytes_per_token"] for each in (raw, ours)]):
                yield Bar(f"stored bytes, raw / {ours.codec}", sizes[0] / sizes[1], smaller)
        if ours != raw:
            continue
        if ours.policy == "evoke" and baselines:
            best = max(map(score, baselines.values()))
            yield Bar(f"evoke / the best other bounded policy {at}", score(ours) / best, 1)
        if ours.policy == "evoke" and "streaming" in baselines and "single-hop" in result["f1"]:
            ratio = score(ours, "single-hop") / score(baselines["streaming"], "single-hop")
            yield Bar(f"evoke / streaming, single-hop, {at}", ratio, 2)
        for name in ("h2o", "streaming") if ours.policy == "epicache" else ():
            if name in baselines:
                yield Bar(f"epicache / {name} {at}", score(ours) / score(baselines[name]), 1)
        less = results[full]["peak_kv_bytes"] / result["peak_kv_bytes"] if full in results else 0
        if ours.policy == "evoke" and less >= _COMPRESSION:
            yield Bar(f"evoke / full, with {less:.1f} times less KV", score(ours) / score(full), 1)


def _plot(path: Path, results: dict[Contender, dict[str, Any]]) -> None:
    lines = defaultdict[str, list[tuple[float, ...]]](list)
    for contender, result in results.items():
        mean, low, high = (result["f1"]["all"][name] for name in ("mean", "low", "high"))
        point = (result["peak_kv_bytes"] / 1e6, mean, mean - low, high - mean)
        lines[contender.policy + ("" if contender.codec == "raw" else f", {contender.codec}")].append(point)
    with figure(path) as axes:
        for number, (label, points) in enumerate(lines.items()):
            megabytes, means, *errors = np.array(sorted(points)).T
            jitter = 1.012 ** (number - len(lines) / 2)  # keeps error bars at the same budget from overlapping
            axes.errorbar(megabytes * jitter, means, errors, label=label, marker="osD^vP*X"[number % 8], capsize=2)
        axes.set(xscale="log", xlabel="peak KV, MB", ylabel="F1, with its 95% interval", ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
