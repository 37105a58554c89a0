"""Garbage collection: find and delete the files in a store that nothing needs.

`attempts` reads the records. `liveness` classifies each folder that they name. `inventory` matches those
folders to the files that exist, and `collect` deletes the garbage. Records, logs and histories always stay.
"""
