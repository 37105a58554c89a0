"""A launch over regions, each on a backend of its own: Ray, Slurm or SkyPilot."""
