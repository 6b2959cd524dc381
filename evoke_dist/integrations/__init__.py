"""Integrations with other inference engines: vLLM and plain transformers."""
