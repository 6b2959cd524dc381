"""The benchmarks of large and old clusters. They use tiny models, so that the system itself is what takes time."""
