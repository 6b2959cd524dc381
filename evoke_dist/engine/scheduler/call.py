"""One request in flight: its identity, its way back to the caller, and what it has cost."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from evoke_dist.api.results import Event
from evoke_dist.errors import CancelledError


@dataclass
class Call:
    emit: Callable[[Event], None] = lambda _: None
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    tenure: str = ""  # when this changes, the session may have been on another engine in between
    cancelled: threading.Event = field(default_factory=threading.Event)
    started: float = field(default_factory=time.perf_counter)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError("the request was cancelled")


@dataclass
class Meter:
    prefilled_tokens: int = 0
    restored_tokens: int = 0
    prefetched_tokens: int = 0
    recomputed_tokens: int = 0
    prefill_seconds: float = 0.0
    restore_seconds: float = 0.0
