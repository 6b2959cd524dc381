"""Lays out a question's prompt and generates its reply."""
