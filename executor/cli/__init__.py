"""The command line that scripts and the `stepwell` command share, and the entry points `main` and `run`."""
