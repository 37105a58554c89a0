"""The model's own answers, and what judges them: reward functions, environments and teachers."""

import posttrain.nn  # noqa: F401  (sets environment variables before JAX and Levanter are imported)
