"""The values that cross every boundary: calls, their arguments and results, and their limits."""
