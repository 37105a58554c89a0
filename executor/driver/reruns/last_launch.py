"""The command line of the latest launch from a folder, which `stepwell why` and `keep` can repeat."""

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from executor.store.cache import cache_folder
from executor.store.digests import digest
from stepwell_common import secrets


@dataclass(frozen=True)
class LastLaunch:
    argv: list[str]  # As given to Python.
    store: str
    was_stopped: bool

    def save(self) -> None:
        with contextlib.suppress(OSError):
            if secrets.scrub(self.argv) == self.argv:
                _file().write_text(json.dumps(vars(self)))
            else:
                self.forget()

    @classmethod
    def load(cls) -> Self | None:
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
        if {"--force", "--debug"}.isdisjoint([before, word.partition("=")[0]])
        and word not in ("--detach", "--yes", "--json")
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
