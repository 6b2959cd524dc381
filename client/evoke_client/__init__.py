"""EVOKE's Python client: sessions, files, streams and jobs over HTTP, blocking or async."""

from evoke_client.api.jobs import JobStatus
from evoke_client.api.requests import Addition
from evoke_client.api.results import Added, Logprob, Progress, Recalled, Reply, Stats
from evoke_client.blocking import Client, Job, Session, Stream, connect
from evoke_client.client import AsyncClient
from evoke_client.errors import (
    AccessError,
    BudgetError,
    BusyError,
    ContextLengthError,
    CrashError,
    EvokeError,
    ForbiddenError,
    InputError,
    ModelError,
    NotFoundError,
    QuotaError,
    StoreError,
    TooLargeError,
    UnavailableError,
)
from evoke_client.job import AsyncJob
from evoke_client.session import AsyncSession, AsyncStream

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
    "Stats",
    "StoreError",
    "Stream",
    "TooLargeError",
    "UnavailableError",
    "connect",
]
