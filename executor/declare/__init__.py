"""What users write: steps, their arguments and sources, resources, estimates and the `Context` protocol."""
