"""`command`: a step that runs an outside program, with the same caching, sweeps and resume as any other.

`declaring` sorts a command line into text, artifacts and the project's files, by their `roles`. `code` hashes
those files and all that `finding` sees them reach, and carries their bytes. `running` starts the program on a
`mirror` of those bytes, as a `process`, and passes its `reports` on to `ctx`.
"""

from executor.external.declaring import command

__all__ = ["command"]
