"""The benchmarks behind `evoke bench`. Each target (a `Bar`) is a ratio or a score measured within one run."""
