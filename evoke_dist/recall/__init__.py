"""Matching a turn against the summaries of everything that a session has read."""
