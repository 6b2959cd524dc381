"""EVOKE's ideas, and its store pool, for other engines."""

from evoke_dist.integrations.transformers import StartRecentCache, StartRecentKVCache

__all__ = ["StartRecentCache", "StartRecentKVCache"]
