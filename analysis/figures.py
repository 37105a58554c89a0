"""Numbers as people read them."""

import math
from collections.abc import Sequence

from analysis.study import Group


def figure(value: float, digits: int = 4) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def written_means(groups: Sequence[Group], metric: str) -> list[tuple[str, str]]:
    """Each group's mean and standard deviation, with the same decimals so that they line up in a column."""
    means = [group.standing.metrics.get(metric) for group in groups]
    finite = [mean for mean in means if mean is not None and math.isfinite(mean)]
    sizes = [abs(mean) for mean in finite if mean] or [1]
    decimals = max(0, 3 - math.floor(math.log10(min(sizes))))
    spreads = [group.spread(metric) for group in groups]
    if all(mean.is_integer() for mean in finite) and not any(spreads):
        decimals = 0
    lines_up = decimals <= 6 and max(sizes) < min(1e12, 1e3 * min(sizes))

    def write(value: float, digits: int) -> str:
        return f"{value:,.{decimals}f}" if lines_up and math.isfinite(value) else figure(value, digits)

    return [
        (
            "–" if mean is None else write(mean, 4),
            "" if spread is None or not any(spreads) else write(spread, 2),
        )
        for mean, spread in zip(means, spreads, strict=True)
    ]
