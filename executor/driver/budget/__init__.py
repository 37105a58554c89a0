"""A launch's cost report and spend tracking."""
