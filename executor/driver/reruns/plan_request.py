"""How `stepwell why` and `stepwell keep` get at an experiment's graph: they start its own launch.

Only that is sure to give the same hashes. The launch finds its errand in the environment, writes a report in
place of announcing itself, and ends where it would first run a step.
"""

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from executor.store.cache import cache_folder
from executor.store.digests import digest
from stepwell_common import secrets

VARIABLE = "_STEPWELL_ERRAND"


@dataclass(frozen=True)
class PlanRequest:
    report: str  # A file, which gets a line of JSON for each step.
    keep: bool
    dry_run: bool
    steps: list[str]  # If any, only these are meant.

    @classmethod
    def given(cls) -> Self | None:
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def tell(self, steps: list[dict[str, Any]]) -> None:
        with open(self.report, "a") as file:
            file.writelines(json.dumps(step) + "\n" for step in steps)


@dataclass(frozen=True)
class LastLaunch:
    """The latest launch from this folder, which is what a `why` or `keep` that names no file is about."""

    argv: list[str]  # As given to Python.
    store: str
    was_stopped: bool

    def remember(self, hidden: list[str]) -> None:
        with contextlib.suppress(OSError):
            if secrets.scrub(self.argv, hidden) == self.argv:
                _file().write_text(json.dumps(vars(self)))
            else:
                self.forget()

    @classmethod
    def recall(cls) -> Self | None:
        try:
            return cls(**json.loads(_file().read_text()))
        except (OSError, ValueError):
            return None

    @staticmethod
    def forget() -> None:
        with contextlib.suppress(OSError):
            _file().unlink()


def _file() -> Path:
    return cache_folder("last") / f"{digest(os.getcwd())[:16]}.json"


def what_to_run(argv: list[str]) -> list[str]:
    """A launch's words, less those that say how to run and not what."""
    return [
        word
        for before, word in zip(["", *argv], argv, strict=False)
        if "--force" not in (before, word.partition("=")[0]) and word not in ("--detach", "--yes", "--json")
    ]


def commands() -> tuple[list[str], list[str]]:
    """What the user typed, and the `keep` for the same launch."""
    program, *words = sys.argv
    if words[:1] == ["sweep"] and Path(program).name in ("stepwell", "__main__.py"):
        rest = sorted(what_to_run(words[1:]), key=lambda word: not _is_matrix_file(word))
        return ["stepwell", *words], ["stepwell", "keep", *rest]
    typed = ["python", *sys.orig_argv[1:]]
    as_a_module = program not in typed
    return typed, ["stepwell", "keep", *([] if as_a_module else what_to_run(sys.argv))]


def _is_matrix_file(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) and os.path.isfile(word)
