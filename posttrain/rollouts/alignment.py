"""Compares two models' log-probs of one text, which they may tokenize differently.

The text is cut wherever both start a token. Within each span, both give a probability to the same characters.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to


def text_and_starts(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> tuple[str, list[int]]:
    """Decode tokens, and find where each starts. Those that split a character start together."""
    pieces, context, done = [], 0, 0
    for end in range(1, len(tokens) + 1):
        # The token before is decoded too, or SentencePiece would drop a leading space.
        before, after = decode(tokens[context:done]), decode(tokens[context:end])
        is_whole = len(after) > len(before) and (end == len(tokens) or not after.endswith(_PARTIAL))
        pieces.append(after[len(before) :] if is_whole else "")
        context, done = (done, end) if is_whole else (context, done)
    return "".join(pieces), list(accumulate(map(len, pieces), initial=0))[:-1]


def starts_after(offset: int, spans: Sequence[tuple[int, int]]) -> list[int]:
    """Return where the tokens that reach past `offset` start, counted from there.

    A tokenizer may leave a token's leading space out of its span, and gives overlapping spans to the tokens
    of one character.
    """
    starts: list[int] = []
    covered = offset
    for start, end in spans:
        if end > offset:
            starts.append(starts[-1] if starts and start < covered else covered - offset)
            covered = max(covered, end)
    return starts


def span_differences(
    starts: Sequence[int], logprobs: Sequence[float], other_starts: Sequence[int], others: Sequence[float]
) -> tuple[np.ndarray, float]:
    """Give each token the other model's log-prob of its span, less its own. Also sum that over the spans."""
    if not len(others):
        return np.zeros(len(starts)), 0.0
    cuts = np.intersect1d(starts, other_starts)
    own, theirs = (np.searchsorted(cuts, each, side="right") - 1 for each in (starts, other_starts))
    differences = np.bincount(theirs, others, len(cuts)) - np.bincount(own, logprobs, len(cuts))
    return differences[own], float(differences.sum())
