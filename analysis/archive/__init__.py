"""Reads and writes archives: folders of runs, without their secrets."""
