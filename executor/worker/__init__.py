"""The worker, which every backend runs: it makes one attempt at a time, from claim to commit."""
