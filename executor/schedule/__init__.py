"""Deciding what starts next, and where. Only `locality` does any I/O."""
