"""Writes HTML reports that work offline."""
