"""Functions for the sandbox's workers to run."""

import ctypes
import os
import sys
import time
from pathlib import Path

from evoke_client.errors import NotFoundError


def echo(*arguments):
    print("what a library prints is not taken for a reply")
    return arguments


def about():
    return {"pid": os.getpid(), "modules": list(sys.modules), "path": sys.path}


def refuse():
    raise NotFoundError("there is no page 4")


def divide(by):
    return 1 / by


def crash():
    ctypes.string_at(0)


def allocate(piece_bytes):
    pieces = []
    while True:
        pieces.append(b"x" * piece_bytes)
        time.sleep(0.005)


def spin(cpu_seconds):
    end = time.process_time() + cpu_seconds
    while time.process_time() < end:
        pass
    return os.nice(0)


def hang(pid_file):
    """Stays in native code, where no Python signal handler or thread can run."""
    Path(pid_file).write_text(str(os.getpid()))
    sum(range(10**15))
