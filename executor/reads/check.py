"""Checking, before a result is served, that what its step read is still as it was."""

import os
import shutil
import subprocess
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

from executor.declare.sources import Source
from executor.reads import Reads
from executor.reads.states import (
    FORWARDED,
    MISSING,
    OPTIONS,
    UNSTABLE,
    Paths,
    glob_base,
    is_untracked,
    may_hold_secrets,
    suffix_key,
    suffix_states,
    variable_state,
)

_NOT_PATHS_TO_CHECK = ("env", "options", "suffix", "wrote", "passed")
_PHRASES = {
    "file": "the content of {} changed",
    "code": "the code in {} changed",
    "exists": "{} was replaced",
    "size": "the size of {} changed",
    "link": "the link {} changed",
    "list": "the names in the folder {} changed",
    "glob": "the files that match {} changed",
    "tree": "the files in {} changed",
}


def changed(
    reads: Reads,
    env: Mapping[str, str],
    remote: bool = False,
    sources: Sequence[Source] = (),
    untracked: Sequence[str] = (),
) -> str | None:
    """Say what differs on this machine from what a step read, or return None if nothing does.

    `env` holds only the variables of the step's `options(env=)`, which are laid over `os.environ` here.
    `sources` are the step's, pinned, and `untracked` is the setting. A step that ran `remote` is compared
    only on the variables that it was sent, the project, and those other paths that exist here too.
    """
    folder = os.getcwd()
    # The cheapest comparisons come first.
    changes = chain(
        _variable_changes(reads, env, remote, untracked),
        _suffix_changes(reads, sources),
        _path_changes(
            reads, Paths(folder, untracked), _SentPaths(folder, untracked, sources) if remote else None
        ),
    )
    return next(changes, None)


def _variable_changes(
    reads: Reads, env: Mapping[str, str], remote: bool, untracked: Sequence[str]
) -> Iterator[str]:
    read = {key.removeprefix("env:"): state for key, state in reads.items() if key.startswith("env:")}
    declared_then, environment = reads.get(OPTIONS, "").split(), ChainMap(dict(env), os.environ)
    # A newly declared variable may be one that a library reads.
    added = [name for name in env if OPTIONS in reads and name not in declared_then and name not in read]
    for name, then in (read | dict.fromkeys(added, MISSING)).items():
        mark = reads.get(FORWARDED.format(name))
        is_sent = name in environment if mark == MISSING else mark is not None
        is_comparable = not remote or name in env or name in declared_then or is_sent
        if is_comparable and not is_untracked(name, untracked):
            now = variable_state(name, environment)
            if now != then and (now or then != MISSING):  # Setting a secret changes nothing.
                yield f"the variable {name} changed"


def _suffix_changes(reads: Reads, sources: Sequence[Source]) -> Iterator[str]:
    now = suffix_states(sources)
    for source in sources:
        if (key := suffix_key(source)) in reads and reads[key] != now[key]:
            yield f"the suffix of {source.location} changed"


def _path_changes(reads: Reads, paths: Paths, sent: Paths | None) -> Iterator[str]:
    for key, then in reads.items():
        kind, _, name = key.partition(":")
        if kind in _NOT_PATHS_TO_CHECK or paths.is_untracked(path := os.path.abspath(name)):
            continue
        if kind not in _PHRASES:
            yield f"it read {name}, which only a newer Stepwell can check"
        elif then == UNSTABLE:
            yield f"{name} changed while the step ran"
        elif (now := paths.state(kind, path)) != then:
            is_lacking = now == MISSING or (kind == "glob" and not os.path.isdir(glob_base(path)))
            if sent and (is_lacking if os.path.isabs(name) else sent.state(kind, path) == then):
                continue
            phrase = "{} is gone" if now == MISSING else "{} now exists" if then == MISSING else None
            yield (phrase or _PHRASES[kind]).format(name)


class _SentPaths(Paths):
    """The project as a cluster sees it: without hidden files, keys, sources and what git ignores."""

    def __init__(self, folder: str, untracked: Sequence[str], sources: Sequence[Source]) -> None:
        super().__init__(folder, untracked)
        self._sources = {source.url for source in sources}

    def state(self, kind: str, path: str) -> str:
        is_sent = kind == "glob" or any(self.shown([path], os.path.commonpath([self._folder, path])))
        return super().state(kind, path) if is_sent else MISSING

    def is_wanted(self, path: str) -> bool:
        stays_here = os.path.basename(path).startswith(".") or path in self._sources or path in self._ignored
        return super().is_wanted(path) and not (stays_here or may_hold_secrets(path))

    @cached_property
    def _ignored(self) -> set[str]:
        command = [
            "git",
            "ls-files",
            "-z",
            "--others",
            "--ignored",
            "--exclude-standard",
            "--directory",
            ":/",
        ]
        names = subprocess.run(command, capture_output=True).stdout if shutil.which("git") else b""
        return {os.path.abspath(name) for name in os.fsdecode(names).split("\0") if name}
