"""Finds the user's edits to `posttrain`, when Stepwell runs from a git clone.

Built-in steps are hashed by a version, so that an upgrade reruns nothing. An edit is whatever differs from
the last commit that the clone shares with its remote's default branch. So an edit counts whether or not it
is committed, and `git pull` moves both sides alike.
"""

import functools
import json
import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from executor.identity.modules import Module
from executor.identity.snapshot import OWN_PACKAGES, Snapshot

PACKAGE = "posttrain"
ORIGINALS = f"{PACKAGE}/originals.json"  # Stands in for git in the copy that a cluster gets.
IGNORE = "STEPWELL_IGNORE_EDITS"
_ROOT = OWN_PACKAGES[0].parent
_PUBLISHED = ("upstream/HEAD", "upstream/main", "origin/HEAD", "origin/main")

type Digests = dict[str, str]


class Edits:
    """`hasher(snapshot)` returns a function that digests each definition that a dotted name reaches."""

    def __init__(self, hasher: Callable[[Snapshot], Callable[[str], Digests]]) -> None:
        self._hasher = hasher
        self.reached_by = functools.cache(self._reached_by)

    def _reached_by(self, name: str) -> Digests:
        """The digests of the edited definitions that a dotted name uses. Empty outside `posttrain`."""
        if name.partition(".")[0] != PACKAGE or not self._versions:
            return {}
        before, after = (digests(name) for digests in self._versions)
        return {f"edit to {label}": digest for label, digest in after.items() if before.get(label) != digest}

    @functools.cached_property
    def _versions(self) -> list[Callable[[str], Digests]]:
        if not (edited := originals()):
            return []
        now = {str(path.relative_to(_ROOT)): path.read_bytes() for path in (_ROOT / PACKAGE).rglob("*.py")}
        before = now | {name: os.fsencode(text) for name, text in edited.items()}
        return [self._hasher(_Sources(files)) for files in (before, now)]


def originals() -> dict[str, str]:
    """The published text of each Python file in `posttrain` that the user has changed or deleted."""
    if os.environ.get(IGNORE):
        return {}
    if (_ROOT / ORIGINALS).is_file():
        return json.loads((_ROOT / ORIGINALS).read_bytes())
    if not (_ROOT / ".git").exists():
        return {}
    base = next(filter(None, (_git("merge-base", "HEAD", branch).strip() for branch in _branches())), "HEAD")
    names = _git("diff", "--name-only", "--no-renames", "-z", base, "--", f"{PACKAGE}/*.py").split("\0")
    return {name: _git("show", f"{base}:{name}") for name in names if name}


def _branches() -> list[str]:
    known = _git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/remotes").split()
    return [branch for branch in _PUBLISHED if branch in known]


def _git(*words: str) -> str:
    # A clone that another user owns is trusted here: this very code is running from it.
    command = ["git", "--no-optional-locks", "-c", f"safe.directory={_ROOT}", *words]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        return os.fsdecode(subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True).stdout)
    except FileNotFoundError:
        return ""


class _Sources(Snapshot):
    """One version of `posttrain`, seen as a project that has not been imported."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__()
        for file, source in files.items():
            path, is_package = _ROOT / file, Path(file).stem == "__init__"
            name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            self._by_name[name] = Module(name, str(path), source, [str(path.parent)] * is_package)

    def find(self, name: str) -> Module | None:
        return self._by_name.get(name)

    def loaded(self) -> list[Module]:
        return []

    def script(self) -> list[Module]:
        return []
