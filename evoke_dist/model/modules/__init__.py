"""Runs any family as transformers' own modules, with our paged attention as their attention function."""
