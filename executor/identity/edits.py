"""Finds the user's edits to `posttrain`, when Stepwell runs from a git clone.

Built-in steps are hashed by a version, so that an upgrade reruns nothing. An edit is whatever differs from
the last commit that the clone shares with its remote's default branch. So an edit counts whether or not it
is committed, and `git pull` moves both sides alike.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from executor.identity.modules import Module
from executor.identity.snapshot import OWN_PACKAGES, Snapshot
from executor.store.cache import cache_root
from executor.store.digests import digest
from executor.store.files import Disk

PACKAGE = "posttrain"
ORIGINALS = f"{PACKAGE}/originals.json"  # Stands in for git in the copy that a cluster gets.
IGNORE = "STEPWELL_IGNORE_EDITS"
_ROOT = OWN_PACKAGES[0].parent
_PUBLISHED = ("upstream/HEAD", "upstream/main", "origin/HEAD", "origin/main")
_PULLED_FROM_URL = re.compile(
    r"^(?P<commit>\w+) pull .*/\S* main(?: \(start\):|: Fast-forward|: (?P<merge>Merge made))", re.MULTILINE
)

type Digests = dict[str, str]


class Edits:
    """`hasher(snapshot)` returns a function that digests each definition that a dotted name reaches."""

    def __init__(self, hasher: Callable[[Snapshot], Callable[[str], Digests]]) -> None:
        self._hasher = hasher
        self.reached_by = functools.cache(self._reached_by)

    def _reached_by(self, name: str) -> Digests:
        """The digests of the edited definitions that a dotted name uses. Empty outside `posttrain`."""
        if name.partition(".")[0] != PACKAGE or not self._files:
            return {}
        cache, key = Disk(str(cache_root() / "edits")), digest([name, self._state])
        with contextlib.suppress(OSError, ValueError):  # Comparing takes seconds, so it is done once.
            return json.loads(cache.read(key) or b"")
        before, after = (digests(name) for digests in self._versions)
        found = {f"edit to {label}": now for label, now in after.items() if before.get(label) != now}
        with contextlib.suppress(OSError):
            cache.write(key, json.dumps(found).encode())
        return found

    @functools.cached_property
    def _files(self) -> list[dict[str, str]]:
        """The package's files as they were published and as they are, or nothing if it is unedited."""
        if not (edited := originals()):
            return []
        now = _sources_in(_ROOT / PACKAGE)
        return [now | edited, now]

    @functools.cached_property
    def _state(self) -> str:
        return digest([self._files, _sources_in(Path(__file__).resolve().parent)])

    @functools.cached_property
    def _versions(self) -> list[Callable[[str], Digests]]:
        return [self._hasher(_Sources(files)) for files in self._files]


def _sources_in(folder: Path) -> dict[str, str]:
    files = filter(Path.is_file, folder.rglob("*.py"))
    return {str(path.relative_to(_ROOT)): os.fsdecode(path.read_bytes()) for path in files}


def originals() -> dict[str, str]:
    """The published text of each Python file in `posttrain` that the user has changed or deleted."""
    if os.environ.get(IGNORE):
        return {}
    if (_ROOT / ORIGINALS).is_file():
        return json.loads((_ROOT / ORIGINALS).read_bytes())
    if not (_ROOT / ".git").exists():
        return {}
    published = _published()
    base = (published and _git("merge-base", "HEAD", *published).strip()) or "HEAD"
    names = _git("diff", "--name-only", "--no-renames", "-z", base, "--", f"{PACKAGE}/*.py").split("\0")
    return {name: _git("show", f"{base}:{name}") for name in names if name}


def _published() -> list[str]:
    """The remote's default branch, and the last `git pull URL main`, which updates no remote branch."""
    known = _git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/remotes").split()
    pulled = _PULLED_FROM_URL.search(_git("reflog", "--format=%H %gs"))
    commits = [pulled["commit"] + "^2" * bool(pulled["merge"])] if pulled else []
    return [branch for branch in _PUBLISHED if branch in known][:1] + commits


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

    def __init__(self, files: Mapping[str, str]) -> None:
        super().__init__()
        for file, source in files.items():
            path, is_package = _ROOT / file, Path(file).stem == "__init__"
            name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            self._by_name[name] = Module(
                name, str(path), os.fsencode(source), [str(path.parent)] * is_package
            )

    def find(self, name: str) -> Module | None:
        return self._by_name.get(name)

    def loaded(self) -> list[Module]:
        return []

    def script(self) -> list[Module]:
        return []
