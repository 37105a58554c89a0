"""Shortens long names for axes and legends, keeping the parts in which they differ."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from analysis.study.groups import Group

WIDTH = 30


def tick_labels(texts: Sequence[str]) -> list[str]:
    short = _abbreviations(texts)
    return [textwrap.fill(short.get(text, text), WIDTH) for text in texts]


def legend_labels(groups: Sequence[Group]) -> dict[Group, str]:
    """Shorten each long value of labels such as `lr=1e-5, model=...`, against its key's other values."""
    pieces = {group: [piece.partition("=") for piece in group.label.split(", ")] for group in groups}
    values: dict[str, list[str]] = {}
    for key, _, value in (piece for label in pieces.values() for piece in label):
        values.setdefault(key, []).append(value)
    short = {key: _abbreviations(found) for key, found in values.items()}
    return {
        group: ", ".join(key + equals + short[key].get(value, value) for key, equals, value in label)
        for group, label in pieces.items()
    }


def _abbreviations(texts: Iterable[str]) -> dict[str, str]:
    """Drop the words that all the long texts start or end with, but for one on each side."""
    long = {text: re.findall(r"[^\W_]+|[\W_]", text) for text in texts if len(text) > WIDTH}
    if len(long) < 2:
        return {}
    head = max(0, _shared_length(long.values()) - 2)
    tail = max(0, _shared_length(words[head:][::-1] for words in long.values()) - 2)
    return {
        text: "…" * bool(head) + "".join(words[head : len(words) - tail]) + "…" * bool(tail)
        for text, words in long.items()
    }


def _shared_length(sequences: Iterable[list[str]]) -> int:
    columns = list(zip(*sequences, strict=False))
    return next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))
