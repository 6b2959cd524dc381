"""Runs coroutines for callers that have no event loop, on one thread for the whole process."""

import asyncio
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from evoke_client.errors import CancelledError

T = TypeVar("T")

_CANCEL_SECONDS = 4.0
_starting = threading.Lock()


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


class Requests:
    """The requests in progress of one owner. Thread-safe. A request costs no thread."""

    def __init__(self) -> None:
        self._running: set[RequestHandle[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> RequestHandle[T]:
        handle = in_background(coroutine)
        self._running.add(handle)
        handle.future.add_done_callback(lambda _: self._running.discard(handle))
        return handle

    def cancel(self) -> None:
        """Waits a few seconds for them to stop."""
        running = self._running.copy()
        for handle in running:
            handle.cancel()
        concurrent.futures.wait([handle.future for handle in running], _CANCEL_SECONDS)


def in_background(coroutine: Coroutine[Any, Any, T]) -> RequestHandle[T]:
    with _starting:
        loop = _loop(os.getpid())
    future = concurrent.futures.Future[T]()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(finish)

    def cancel() -> None:
        if not tasks[0].cancelling():  # a second cancellation would interrupt the cleanup
            tasks[0].cancel()

    def finish(task: asyncio.Task[T]) -> None:
        error = CancelledError("the request was cancelled") if task.cancelled() else task.exception()
        if error:
            future.set_exception(error)
        else:
            future.set_result(task.result())

    future.set_running_or_notify_cancel()
    loop.call_soon_threadsafe(start)
    return RequestHandle(future, functools.partial(loop.call_soon_threadsafe, cancel))


@functools.cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """A forked process needs a loop of its own, because threads do not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="evoke-requests", daemon=True).start()
    return loop
