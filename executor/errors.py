"""The errors that Stepwell raises on purpose. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class UsageError(Exception):
    """A wrong call or file. It is shown without a traceback."""


class StoreError(Exception):
    """The store cannot be reached or written, or has lost something that it recorded."""


class RunFailed(Exception):
    """`run` could not finish every step."""


def require(extra: str, *modules: str) -> None:
    """Give the install command for `extra` unless all of `modules` are installed. Imports none of them."""
    for module in modules:
        if find_spec(module) is None:
            raise UsageError(f"{module} is not installed: run pip install 'stepwell[{extra}]'")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the right one."""
    choices = sorted(set(known))
    if nearest := difflib.get_close_matches(word, choices, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    if not choices:
        return "There is none to choose from."
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
