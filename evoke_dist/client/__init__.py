"""`connect`, which adds Ray to evoke_client's client. docs/reference.md describes it."""

from evoke_dist.client.connection import connect

__all__ = ["connect"]
