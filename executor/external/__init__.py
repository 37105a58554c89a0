"""`command`: a step that runs an outside program, with the same caching, sweeps and resume as any other.

`argv` parses a command line into text, artifacts and the project's files. `code` hashes those files and their
`dependencies`, and holds their bytes. `runner` starts the program as a `process` in an `overlay` of those
bytes, has whatever else it reads recorded, and leaves it to `monitor` to forward its `metrics_file` to `ctx`.
`hooks` is the worker's side of `stepwell_hooks`, which follows trainers that know nothing of Stepwell.
"""

from executor.external.argv import command

__all__ = ["command"]
