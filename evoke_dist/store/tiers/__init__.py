"""The block cache of one store: a warm tier in RAM and a cold tier on disk."""
