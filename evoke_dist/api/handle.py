"""The caller's handle on a request that is in progress."""

import concurrent.futures
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_CANCEL_SECONDS = 4.0


@dataclass(frozen=True)
class RequestHandle(Generic[T]):
    """Any thread may use it. After `cancel`, the future fails with CancelledError once the request has stopped."""

    future: concurrent.futures.Future[T]
    cancel: Callable[[], object]

    def result(self) -> T:
        """Blocks until the request ends. If the wait is interrupted, for example by Ctrl-C, it cancels the request."""
        try:
            return self.future.result()
        finally:
            self.close()

    def close(self) -> None:
        """Cancels the request if it is still running, and waits a few seconds for it to stop."""
        if not self.future.done():
            self.cancel()
            concurrent.futures.wait([self.future], _CANCEL_SECONDS)
