"""Losses, and the stored log-probs that metrics are computed from."""
