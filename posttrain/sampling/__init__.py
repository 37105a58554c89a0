"""Text generation."""

import posttrain.nn  # noqa: F401  (sets environment variables before JAX and Levanter are imported)
