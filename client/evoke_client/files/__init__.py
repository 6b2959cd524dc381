"""Reads the files and folders that a caller names, on the machine that has them."""
