"""Imports other tools' log files into an archive."""
