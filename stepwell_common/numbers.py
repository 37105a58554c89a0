"""Converts logged numbers to floats."""

import math


def to_float(number: float | str) -> float:
    """Like `float`, but an integer that is too large becomes an infinity, as such a decimal does."""
    try:
        return float(number)
    except OverflowError:
        return math.inf if int(number) > 0 else -math.inf
