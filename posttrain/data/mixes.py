"""Weighted mixes of datasets: how many rows of the training set each dataset gets, and which."""

from collections.abc import Sequence

import numpy as np

from executor import UsageError

MAX_GROWTH = 100


def mixed_sizes(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Size the smallest epoch that has these shares, and every example at least once."""
    if 0 in sizes:
        raise UsageError(
            f"All of dataset {sizes.index(0) + 1} in train_data went to the validation split. Give val_data."
        )
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if scale * sum(weights) > MAX_GROWTH * sum(sizes):
        raise UsageError(
            f"With train_data's weights, one epoch is {scale * sum(weights):,.0f} examples, over "
            f"{MAX_GROWTH} times the {sum(sizes):,} that there are. Raise the smallest weight, or use less "
            "of that dataset."
        )
    return [round(scale * weight) for weight in weights]


def repeats(start: int, count: int, size: int, mixed_size: int) -> np.ndarray:
    """Return how often each of `count` examples from `start` is used. The remainder is spread evenly."""
    return np.diff(np.arange(start, start + count + 1) * mixed_size // size)
