"""Benchmarks of answer quality: facts hidden in long texts, and the LoCoMo conversations."""
