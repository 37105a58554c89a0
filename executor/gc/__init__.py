"""Finding and removing what a store holds and nothing needs.

`census` reads the records. `needs` says what each folder that they name is for, as `folders`. `inventory` holds
those against the files that are really there, and `collect` removes them. Records, logs and histories stay.
"""
