"""A run, and what its config keys and metric names mean."""
