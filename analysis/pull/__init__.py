"""Downloads runs from W&B into an archive."""
