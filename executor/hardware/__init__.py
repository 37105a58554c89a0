"""Accelerators, what each chip offers, and what this machine has."""
