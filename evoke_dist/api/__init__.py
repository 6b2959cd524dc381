"""The types that cross every boundary: requests, results and their limits."""
