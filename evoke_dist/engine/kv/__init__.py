"""KV on its way between the tiers: hot pages, working sets, restores, write-behind and prefetch."""
