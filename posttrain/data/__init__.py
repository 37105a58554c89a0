"""From users' files to tokens: `readers` → `fields` → `formats` → `chat` → `tokenization` → `cache_writer`.

Nothing here imports JAX, and memory does not grow with the training data.
"""
