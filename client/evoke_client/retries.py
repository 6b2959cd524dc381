"""What both transports need in order to try a call again."""

import math
import time
from collections.abc import Callable

from evoke_client.api.results import Event, Token
from evoke_client.errors import EvokeError
from evoke_client.transport import Emit

_FAILOVER_SECONDS = 120.0
_MAX_OUTAGES = 4
_RETRY_SECONDS = 0.25


class Backoff:
    """Spaces out a request's attempts, and gives up once an outage has lasted too long.

    A failure long after the last one begins a new outage, so that a long request outlives a few. Their number is
    limited, because attempts that each fail slowly look the same.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.failures = 0
        self._clock = clock
        self._outages = 0
        self._first = self._last = -math.inf  # the times of this outage's failures

    def delay_after(self, error: EvokeError) -> float:
        """Returns the seconds to wait before the next attempt, or raises the error."""
        now = self._clock()
        if now - self._last > _FAILOVER_SECONDS:
            self._first = now
            self._outages += 1
        self._last = now
        self.failures += 1
        if now - self._first > _FAILOVER_SECONDS or self._outages > _MAX_OUTAGES:
            raise type(error)(f"{error}; gave up after {self.failures} attempts") from error
        return min(_RETRY_SECONDS + (now - self._first) / 8, 2.0)


class ResumedStream:
    """A later attempt generates the reply again from its start. This passes on only what the caller has not seen."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._sent_text = ""
        self._sent_tokens = 0
        self._attempt_characters = 0

    def begin(self) -> Emit:
        """Returns the function that receives a new attempt's events."""
        self._attempt_characters = 0
        return self._receive

    def continue_with(self, text: str, start: int = 0) -> None:
        """`text` is the reply from character `start` on."""
        if not text.startswith(seen := self._sent_text[start : start + len(text)]):
            raise EvokeError("the reply was interrupted, and the next attempt wrote another text")
        if new := text[len(seen) :]:
            self._sent_text += new
            self._emit(new)

    def _receive(self, event: Event) -> None:
        if isinstance(event, str):
            self.continue_with(event, self._attempt_characters)
            self._attempt_characters += len(event)
        elif not isinstance(event, Token):
            self._emit(event)
        elif event.index == self._sent_tokens:
            self._sent_tokens += 1
            self._emit(event)
