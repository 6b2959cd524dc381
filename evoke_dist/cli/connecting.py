"""Connects a command to its service.

The first command on a data folder (the owner) starts the service, and later ones attach to it. Attached commands hold
a shared lock on the folder, and the owner takes an exclusive lock before it exits, so it waits for them to finish.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import evoke_dist
from evoke_client import Client
from evoke_dist.cli import display
from evoke_dist.config import load_settings

_OWNER_EXIT_SECONDS = 700.0  # an exiting owner first writes its warm blocks to disk
_ATTACHED_WAIT_SECONDS = 3600.0


@contextlib.contextmanager
def connected(*, finishes: bool = True, waits: bool = True, **given: Any) -> Iterator[Client]:
    """If the command `finishes` by itself, an owner waits for it. As the owner, it waits for others if `waits`."""
    settings = load_settings(**given)
    folder = None if settings.address else settings.data_folder()
    with contextlib.ExitStack() as locks:
        _lock(locks, folder, fcntl.LOCK_SH, _OWNER_EXIT_SECONDS)
        with display.progress_bar() as show:
            client = evoke_dist.connect(progress=show, attach=True, **given)
        with client:
            if client.attached and finishes:
                _lock(locks, folder, fcntl.LOCK_SH, 0)  # the folder may not have existed at the first attempt
            else:
                locks.close()
            yield client
            if finishes and folder and not client.attached:
                display.engine_warnings(client.info())
            if waits and not client.attached:
                _lock(locks, folder, fcntl.LOCK_EX, _ATTACHED_WAIT_SECONDS)


def _lock(locks: contextlib.ExitStack, folder: Path | None, kind: int, timeout_seconds: float) -> None:
    """Best effort: after the timeout or any error, the command continues without the lock."""
    deadline, announced = time.monotonic() + timeout_seconds, False
    with contextlib.suppress(OSError):
        if folder is None:
            return
        locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            if time.monotonic() >= deadline:
                return
            if not announced:
                display.note(f"Waiting for another command that uses {folder}.")
            announced = True
            time.sleep(0.1)
