"""Benchmarks of what clients wait for: the HTTP server, agents' requests, and a command's start."""
