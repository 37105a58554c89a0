"""Identity: what goes into a step's hash, and what never does. docs/identity.md is the specification."""
