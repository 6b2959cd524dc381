"""Reports the results of question sets: each system's scores, paired intervals, and the targets."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evoke_dist.bench.quality.qa_data import ENGLISH
from evoke_dist.bench.report import Bar, Report

OURS, RIVAL, CEILING = "evoke", "retrieval", "gold evidence"
_RATIO_BARS = {"evidence": 1.0, "F1": 1.1, "right": 1.0}
_SPEED_BAR, _LANGUAGE_BAR = 4, 0.8
_RESAMPLES = 2000


@dataclass(frozen=True)
class Answer:
    """One system's result for one question. If only evidence is measured, it has no other score and no time."""

    scores: dict[str, float]
    shown: list[str]
    reply: str | None = None
    first_token_seconds: float | None = None


@dataclass(frozen=True)
class SetResult:
    name: str
    language: str
    answers: dict[str, list[Answer]]  # by system; every list has the same questions in the same order

    def scores(self, system: str, measure: str) -> list[float]:
        return [answer.scores[measure] for answer in self.answers[system]]

    @property
    def measures(self) -> list[str]:
        return list(self.answers[OURS][0].scores)


def report(title: str, results: Sequence[SetResult]) -> Report:
    english = [each for each in results if each.language == ENGLISH]
    others = [each for each in results if each.language != ENGLISH]
    groups = [(each.name, [each]) for each in english] + [("all English", english)] * (len(english) > 1)
    groups += [(each.name, [each]) for each in others]
    bars = list(_english_bars(english)) if english else []
    for language in dict.fromkeys(each.language for each in results):
        sets = [each for each in results if each.language == language]
        bars.append(Bar(f"evidence in language {language}", _mean(sets, OURS, "evidence"), _LANGUAGE_BAR))
    return Report(title, [row for name, sets in groups for row in rows(name, sets)], bars)


def rows(name: str, sets: Sequence[SetResult]) -> Iterator[dict[str, Any]]:
    """A row for each system, and one for our difference from the rival. Every set has the same weight."""
    label = "set" if sets[0].language == ENGLISH else "set in another language"
    start, measures = {label: name, "questions": sum(len(each.answers[OURS]) for each in sets)}, sets[0].measures
    for system in sets[0].answers:
        seconds = _median_seconds(sets, system)
        times = {} if seconds is None else {"first token, ms": round(1000 * seconds)}
        yield start | {"system": system} | {each: f"{_mean(sets, system, each):.3f}" for each in measures} | times
    gains = {each: "{:+.3f} ({:+.3f} to {:+.3f})".format(*_gain(sets, each)) for each in measures}
    times_sooner = {} if (ratio := _times_sooner(sets)) is None else {"first token, ms": f"{ratio:.1f}x sooner"}
    yield start | {"system": f"{OURS} - {RIVAL}"} | gains | times_sooner


def paired_interval(differences: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The mean of the sets' mean differences, and the ends of its 95% interval. Each set is resampled on its own."""
    random = np.random.default_rng(0)
    means = np.mean([random.choice(each, (_RESAMPLES, len(each))).mean(axis=1) for each in differences], axis=0)
    low, high = np.quantile(means, (0.025, 0.975))
    return statistics.fmean(map(statistics.fmean, differences)), float(low), float(high)


def _english_bars(sets: Sequence[SetResult]) -> Iterator[Bar]:
    for measure in sets[0].measures:
        ours, rival = (max(_mean(sets, system, measure), 1e-9) for system in (OURS, RIVAL))
        yield Bar(f"{measure} in English, {OURS} / {RIVAL}", ours / rival, _RATIO_BARS[measure])
    if (ratio := _times_sooner(sets)) is not None:
        yield Bar(f"time to first token in English, {RIVAL} / {OURS}", ratio, _SPEED_BAR)
    for measure in sets[0].measures:
        high, name = min((_gain([each], measure)[2], each.name) for each in sets)
        yield Bar(f"{measure}, {OURS} - {RIVAL}: the top of the interval on the worst English set ({name})", high, 0)


def _mean(sets: Sequence[SetResult], system: str, measure: str) -> float:
    return statistics.fmean(statistics.fmean(each.scores(system, measure)) for each in sets)


def _gain(sets: Sequence[SetResult], measure: str) -> tuple[float, float, float]:
    differences = [np.subtract(each.scores(OURS, measure), each.scores(RIVAL, measure)).tolist() for each in sets]
    return paired_interval(differences)


def _median_seconds(sets: Sequence[SetResult], system: str) -> float | None:
    times = [answer.first_token_seconds for each in sets for answer in each.answers[system]]
    measured = [seconds for seconds in times if seconds is not None]
    return statistics.median(measured) if measured else None


def _times_sooner(sets: Sequence[SetResult]) -> float | None:
    ours, rival = _median_seconds(sets, OURS), _median_seconds(sets, RIVAL)
    return rival / ours if ours and rival else None
