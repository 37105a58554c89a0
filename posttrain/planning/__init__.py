"""How a model will be run: packing, memory and schedules. Imports no JAX, so that quotes can use it."""
