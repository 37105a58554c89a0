"""Publish steps' metrics: as runs in the store, and to W&B."""
