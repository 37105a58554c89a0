"""For unit tests that call a step's body in their own process, where mocks apply."""

import os
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.store.artifacts import Artifact
from executor.worker.scratch import ScratchContext

__all__ = ["FakeInput", "ScratchContext"]


class FakeInput(Artifact):
    """Stands in for an earlier step or a source, with this file or folder and this result."""

    def __init__(self, path: str | os.PathLike[str] | None = None, result: Any = None) -> None:
        self._path, self._result = path, result

    @property
    def path(self) -> Path:
        if self._path is None:
            raise UsageError("The step reads the files of a FakeInput that has none. Give it a path.")
        return Path(self._path).absolute()

    @property
    def url(self) -> str:
        return str(self.path)

    @property
    def result(self) -> Any:
        return self._result
