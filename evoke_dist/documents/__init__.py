"""Turns users' files into text, and cuts text into blocks."""
