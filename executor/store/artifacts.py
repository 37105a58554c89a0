"""`Artifact`: the interface of everything that a step can depend on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self


class Artifact(ABC):
    """The output of a step, or a source from outside. Pass one as an argument to depend on it."""

    @property
    @abstractmethod
    def path(self) -> Path:
        """Its path on this machine. It is fetched from a bucket on first use."""

    def fetch(self, is_wanted: Callable[[str], bool]) -> Path:
        """Like `path`, but from a bucket only the files whose relative paths are wanted need be fetched."""
        return self.path

    @property
    @abstractmethod
    def url(self) -> str:
        """Its URL, for streaming through fsspec."""

    @property
    def finished(self) -> bool:
        """Whether it can be read yet. Only an estimate is ever given one that cannot."""
        return True

    @property
    def result(self) -> Any:
        """The JSON value that the step returned. A source has none."""
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An artifact never changes, so the copy of an argument shares those that it holds."""
        return self
