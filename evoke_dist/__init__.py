"""EVOKE: contexts far longer than the KV budget, recalled without being recomputed."""

import os
import sys

# `python -m evoke_dist` puts the working directory first on the import path. The `evoke` command does not.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == __name__ and not sys.flags.safe_path:  # noqa: SIM102
    if sys.path[0] != os.path.dirname(__path__[0]):
        del sys.path[0]

import importlib
from typing import TYPE_CHECKING, Any

from evoke_client import (
    AccessError,
    Added,
    Addition,
    AsyncClient,
    AsyncJob,
    AsyncSession,
    AsyncStream,
    BudgetError,
    BusyError,
    Client,
    ContextLengthError,
    CrashError,
    EvokeError,
    ForbiddenError,
    InputError,
    Job,
    JobStatus,
    Logprob,
    ModelError,
    NotFoundError,
    Progress,
    QuotaError,
    Recalled,
    Reply,
    Session,
    Stats,
    StoreError,
    Stream,
    TooLargeError,
    UnavailableError,
)

if TYPE_CHECKING:
    from evoke_dist.client import connect
    from evoke_dist.integrations.transformers import StartRecentCache, StartRecentKVCache

__all__ = [
    "AccessError",
    "Added",
    "Addition",
    "AsyncClient",
    "AsyncJob",
    "AsyncSession",
    "AsyncStream",
    "BudgetError",
    "BusyError",
    "Client",
    "ContextLengthError",
    "CrashError",
    "EvokeError",
    "ForbiddenError",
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
    """These are imported on first use, so that the engine needs no pydantic, and the client no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "integrations.transformers" if name.startswith("StartRecent") else "client"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
