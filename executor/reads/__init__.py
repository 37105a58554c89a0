"""What a step reads without declaring it: files, folders, code and environment variables.

The `observer` reports each access in any Python process. The `tracer` turns an attempt's reports into
`Reads`, by way of `accesses` and `code`. `check` compares those with the current `states`.
"""

# A short digest of the state of each thing that was read, by `KIND:NAME`. Keys and digests are stored.
# `states` lists the kinds. A path in the project is relative to the launch's working directory.
type Reads = dict[str, str]
