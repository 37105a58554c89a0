"""Reads matrix files and W&B sweep files into a `Sweep`."""
