"""From users' files to token arrays: `readers` → `shapes` → `chat` → `encoding` → `build` → `cache`.

There is no JAX here, and memory does not grow with the training data.
"""
