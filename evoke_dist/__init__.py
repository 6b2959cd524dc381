"""EVOKE: contexts far longer than the KV budget, recalled without being recomputed."""

import os
import sys

# `python -m evoke_dist` puts the working directory first on the import path. The `evoke` command does not.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == __name__ and not sys.flags.safe_path:  # noqa: SIM102
    if sys.path[0] != os.path.dirname(__path__[0]):
        del sys.path[0]

import importlib
from typing import TYPE_CHECKING, Any

from evoke_dist.api.requests import Addition
from evoke_dist.api.results import Added, Logprob, Progress, Recalled, Reply, Stats
from evoke_dist.errors import (
    BudgetError,
    BusyError,
    ContextLengthError,
    CrashError,
    EvokeError,
    InputError,
    ModelError,
    NotFoundError,
    QuotaError,
    StoreError,
    TooLargeError,
    UnavailableError,
)
from evoke_dist.jobs.spec import JobStatus

if TYPE_CHECKING:
    from evoke_dist.client import Client, Job, Session, Stream, connect
    from evoke_dist.integrations.transformers import StartRecentCache, StartRecentKVCache

__all__ = [
    "Added",
    "Addition",
    "BudgetError",
    "BusyError",
    "Client",
    "ContextLengthError",
    "CrashError",
    "EvokeError",
    "InputError",
    "Job",
    "JobStatus",
    "Logprob",
    "ModelError",
    "NotFoundError",
    "Progress",
    "QuotaError",
    "Recalled",
    "Reply",
    "Session",
    "StartRecentCache",
    "StartRecentKVCache",
    "Stats",
    "StoreError",
    "Stream",
    "TooLargeError",
    "UnavailableError",
    "connect",
]


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that the engine needs no Ray, and the client no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "integrations.transformers" if name.startswith("StartRecent") else "client"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
