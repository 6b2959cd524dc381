"""The benchmarks behind `evoke bench`. Each bar is a ratio, or a score, measured within one run."""
