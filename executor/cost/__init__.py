"""Prices, offers of hardware and earlier timings, from which quotes are made. See docs/cost.md.

None of it enters a hash, and none of it decides a result.
"""
