"""Accelerator names, chip specifications, and detection of this machine's hardware."""
