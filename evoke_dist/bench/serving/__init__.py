"""Benchmarks of the HTTP server, and of what agents ask of it."""
