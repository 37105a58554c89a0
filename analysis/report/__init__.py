"""Writes HTML reports that work offline, and figures for papers. `browser/` holds the page's script."""
