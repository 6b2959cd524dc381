"""Thin Ray wrappers around the engine and the store, and the router. Only this folder imports Ray."""
