"""Explains why a step reruns, and keeps finished work across a harmless edit.

A claim records exactly what was hashed. `versions` parses that into a tree, `matching` finds the stored
version nearest to a step, `differences` describes what changed, and `keep` reuses the old work if only
code did.
"""
