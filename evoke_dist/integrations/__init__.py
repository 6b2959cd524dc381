"""Integrations with other inference engines: vLLM, SGLang and plain transformers."""
