"""Models behind an OpenAI-compatible API. `config` is light enough to import while a graph is built."""
