"""The trainer, its checkpoints, and the scoring of whole datasets."""

import posttrain.nn  # noqa: F401  (sets environment variables before JAX and Levanter are imported)
