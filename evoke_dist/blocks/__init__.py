"""Blocks of KV: how text is cut into them, how they are named, and how they are stored."""
