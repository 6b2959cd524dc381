"""The Python client. docs/reference.md describes it."""

from evoke_dist.client.connection import Client, connect
from evoke_dist.client.job import Job
from evoke_dist.client.session import Session, Stream

__all__ = ["Client", "Job", "Session", "Stream", "connect"]
