"""Copies the pool's logs and blocks to the object store, and brings back the logs that the pool lacks."""
