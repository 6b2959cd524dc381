"""Benchmarks against other inference servers."""
