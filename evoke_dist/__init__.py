"""EVOKE: contexts far longer than the KV budget, recalled without being recomputed."""

from typing import TYPE_CHECKING, Any

from evoke_dist.errors import BudgetError, EvokeError, InputError, ModelError, StoreError, UnavailableError
from evoke_dist.jobs.spec import JobStatus
from evoke_dist.requests import Addition
from evoke_dist.results import Added, Progress, Recalled, Reply, Stats

if TYPE_CHECKING:
    from evoke_dist.client import Client, Job, Session, Stream, connect

__all__ = [
    "Added",
    "Addition",
    "BudgetError",
    "Client",
    "EvokeError",
    "InputError",
    "Job",
    "JobStatus",
    "ModelError",
    "Progress",
    "Recalled",
    "Reply",
    "Session",
    "Stats",
    "StoreError",
    "Stream",
    "UnavailableError",
    "connect",
]


def __getattr__(name: str) -> Any:
    """The client is imported on first use, so that the engine can be imported without Ray."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from evoke_dist import client

    return getattr(client, name)
