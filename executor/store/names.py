"""Match what a user typed against steps' names and hashes. Every command and flag uses these rules."""

import fnmatch
from collections.abc import Collection, Mapping


def aliases(name: str, function: str) -> set[str]:
    """What a step can be called: its name, any part of that between slashes, or its function."""
    return {name, function, *name.split("/")}


def is_match(pattern: str, names: Collection[str]) -> bool:
    return pattern in names or bool(fnmatch.filter(names, pattern))


def match_steps(pattern: str, steps: Mapping[str, Collection[str]], min_digits: int = 6) -> list[str]:
    """The hashes with an alias that `pattern` equals or globs, or else those that start with it."""
    named = [hash for hash, names in steps.items() if is_match(pattern, names)]
    return named or [hash for hash in steps if len(pattern) >= min_digits and hash.startswith(pattern)]
