"""An engine's counters. A name is a family and a label, as in `blocks/hot`; serving/metrics.py says what each means."""

import bisect
import threading
from collections import defaultdict

BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, float("inf"))
FAST_PATHS = ("attention", "graphs", "run_ahead", "restore")  # the labels of the family `disabled`


class Counters:
    def __init__(self) -> None:
        self._counts = defaultdict[str, float](float)
        self._lock = threading.Lock()

    def add(self, name: str, amount: float = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    def observe(self, family: str, seconds: float) -> None:
        """Adds a sample to a histogram. Its labels are `sum` and the upper bound of each bucket."""
        with self._lock:
            self._counts[f"{family}/{BUCKETS_SECONDS[bisect.bisect_left(BUCKETS_SECONDS, seconds)]}"] += 1
            self._counts[f"{family}/sum"] += seconds

    def counts(self) -> dict[str, float]:
        with self._lock:
            return dict(self._counts)
