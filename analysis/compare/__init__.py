"""Compares two runs step by step, and checks regression gates."""
