"""Retrieval: finds the blocks of a session that match a question, and predicts which ones to prefetch."""
