"""Reads long documents, a segment at a time."""
