"""KV blocks: their keys, their stored format, and their metadata."""
