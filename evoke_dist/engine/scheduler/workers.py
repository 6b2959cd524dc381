"""The engine's worker threads. Their number is fixed, however many requests there are."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from evoke_dist.engine.scheduler.needs import Lane

THREADS = {Lane.MODEL: 1, Lane.STORE: 8, Lane.CPU: 2, Lane.BULK: 2, Lane.GRAMMAR: 2}
_LOW_NICENESS = 10


class Workers:
    def __init__(self) -> None:
        self._pools = {
            lane: ThreadPoolExecutor(count, f"evoke-{lane.name.lower()}", _set_priority, (lane,))
            for lane, count in THREADS.items()
        }

    def submit(self, lane: Lane, function: Callable[[], Any]) -> Future[Any]:
        return self._pools[lane].submit(function)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


def _set_priority(lane: Lane) -> None:
    if lane is Lane.GRAMMAR and sys.platform == "linux":  # elsewhere it would apply to the whole process
        os.nice(_LOW_NICENESS)
