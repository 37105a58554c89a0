"""Filters, groups and ranks runs, and tests whether the winner's lead is significant."""
