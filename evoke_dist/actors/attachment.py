"""Watches a service that another process owns, and that can therefore end at any time."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import ray

from evoke_client.errors import EvokeError
from evoke_dist.actors import instance

_WATCH_SECONDS = 0.5


class Attachment:
    def __init__(self, folder: Path, owner: instance.Instance) -> None:
        self._folder, self._owner = folder, owner
        self._lock, self._calls, self._closed = threading.Lock(), 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="evoke-attached", daemon=True)
        self._watcher.start()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps each call through Ray, and raises a clear error once the owner has ended."""
        with self._lock:
            self._check()
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _check(self) -> None:
        if instance.find(self._folder) != self._owner:
            raise EvokeError(f"the EVOKE that owned {self._folder} has ended, and kept all that it acknowledged")

    def _watch(self) -> None:
        """Disconnects when the owner ends. Otherwise Ray would spin for a minute, and then kill this process."""
        while not self._closed.wait(_WATCH_SECONDS):
            with self._lock:
                if not self._calls and instance.find(self._folder) != self._owner:
                    ray.shutdown()
                    return
