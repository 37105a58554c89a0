"""Rented machines: each allocation is a SkyPilot cluster, made by the `sky` command."""
