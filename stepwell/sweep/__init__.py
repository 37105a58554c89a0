"""`stepwell sweep`: many configs of one experiment, run as one graph.

`readers` parse a file into a `spec.Sweep`, `members` builds its points into one graph, and `driver` runs
them, with `halving` and `search`. The driver keeps no state: it derives every decision from the store.
"""
