"""From users' files to token arrays: `readers` → `shapes` → `chat` → `build` → `cache`. No JAX here."""
