"""Keeps a result's masked secrets from being computed with, as if the mask were the value."""

from typing import Any, NoReturn

from executor.errors import UsageError

# Unlike the mask in logs, this is not text that a step might return for reasons of its own.
WITHHELD = "[secret withheld by Stepwell]"


class Withheld:
    """Stands for a string that was stored without its secret. Any use of it raises."""

    def __init__(self, step: str) -> None:
        self._step = step

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError(
            f"This part of the result of {self._step} held a secret, so it was not stored. Pass a secret in "
            "an environment variable. Write text that only looks like one to a file in ctx.out."
        )

    __str__ = __format__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse
    __eq__ = __lt__ = __gt__ = __add__ = __radd__ = __mod__ = __fspath__ = __reduce_ex__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        return WITHHELD


def guarded(result: Any, step: str) -> Any:
    """Copy a stored result, with a `Withheld` in place of each string that was masked."""
    if isinstance(result, dict):
        return {guarded(key, step): guarded(item, step) for key, item in result.items()}
    if isinstance(result, list):
        return [guarded(item, step) for item in result]
    return Withheld(step) if isinstance(result, str) and WITHHELD in result else result
