"""Critical values of Student's t, which the base install has no SciPy for."""

import math
from functools import cache

ALPHA, Z = 0.05, 1.96
_MAX_DOF = 1000  # Beyond this, t changes only in its fourth digit.


def t_critical(dof: int, alpha: float = ALPHA) -> float:
    """Find the value that |t| exceeds with probability `alpha`."""
    return _critical(min(dof, _MAX_DOF), alpha)


@cache
def _critical(dof: int, alpha: float) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _coverage(middle, dof) < 1 - alpha else (low, middle)
    return math.sqrt(dof) * math.tan(low)


def _coverage(angle: float, dof: int) -> float:
    """Compute P(|t| < sqrt(dof) tan(angle)), which is a finite series in the angle's cosine."""
    odd, cosine = dof % 2, math.cos(angle)
    total, term = 0.0, cosine**odd
    for power in range(odd, dof - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
