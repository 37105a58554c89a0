"""Computes step hashes. docs/identity.md specifies what is hashed and what is not."""
