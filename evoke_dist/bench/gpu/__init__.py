"""`python -m evoke_dist.bench.gpu` checks and times the engine on random weights, with no Ray, store or download."""
