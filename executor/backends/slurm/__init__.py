"""The Slurm backend: each allocation is a batch job, submitted from a node that shares its file system."""
