"""EVOKE's ideas, and its store pool, for other engines."""
