"""Connects a command. Commands on one data folder share its owner's service, and a lock on the folder itself keeps the
owner from leaving in the middle of another's work.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import evoke_dist
from evoke_dist.cli import display
from evoke_dist.config import load_settings

if TYPE_CHECKING:
    from evoke_dist.client import Client

_LEAVING_SECONDS = 700.0  # an owner first writes its warm blocks to disk
_GUESTS_SECONDS = 3600.0


@contextlib.contextmanager
def connected(address: str | None, *, finishes: bool = True, waits: bool = True, **given: Any) -> Iterator["Client"]:
    """An owner that ends normally `waits` for those of its guests that `finish` by themselves."""
    settings = load_settings(address=address, **given)
    folder = None if settings.address else settings.data_folder()
    with contextlib.ExitStack() as locks:
        _lock(locks, folder, fcntl.LOCK_SH, _LEAVING_SECONDS)
        with display.progress_bar() as show:
            client = evoke_dist.connect(address, progress=show, attach=True, **given)
        with client:
            if client.attached and finishes:
                _lock(locks, folder, fcntl.LOCK_SH, 0)  # the folder may not have been there before
            else:
                locks.close()
            yield client
            if waits and not client.attached:
                _lock(locks, folder, fcntl.LOCK_EX, _GUESTS_SECONDS)


def _lock(locks: contextlib.ExitStack, folder: Path | None, kind: int, timeout_seconds: float) -> None:
    """It is only a courtesy, so a command goes on without it."""
    deadline, told = time.monotonic() + timeout_seconds, False
    with contextlib.suppress(OSError):
        if folder is None:
            return
        locks.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            if time.monotonic() >= deadline:
                return
            if not told:
                display.note(f"Waiting for another command that uses {folder}.")
            told = True
            time.sleep(0.1)
