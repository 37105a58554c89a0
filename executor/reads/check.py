"""Checking, before a result is served, that what its step read is still as it was."""

import os
import shutil
import subprocess
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from executor.declare.sources import Source
from executor.reads import Reads
from executor.reads.states import (
    MISSING,
    OPTIONS,
    UNSTABLE,
    Paths,
    glob_base,
    is_untracked,
    suffix_key,
    suffix_states,
    variable_state,
)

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
    `sources` are the step's, pinned, and `untracked` is the setting. A step that ran `remote` saw neither
    this shell's variables nor this machine's disk, so it is compared only on its declared variables, the
    project, and the paths outside the project that exist here too.
    """
    # The cheapest comparisons come first.
    changes = chain(
        _variable_changes(reads, env, remote, untracked),
        _suffix_changes(reads, sources),
        _path_changes(reads, remote, Paths(os.getcwd(), untracked)),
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
        is_comparable = not remote or name in env or name in declared_then
        if is_comparable and not is_untracked(name, untracked):
            now = variable_state(name, environment)
            if now != then and (now or then != MISSING):  # Setting a secret changes nothing.
                yield f"the variable {name} changed"


def _suffix_changes(reads: Reads, sources: Sequence[Source]) -> Iterator[str]:
    now = suffix_states(sources)
    for source in sources:
        if (key := suffix_key(source)) in reads and reads[key] != now[key]:
            yield f"the suffix of {source.location} changed"


def _path_changes(reads: Reads, remote: bool, paths: Paths) -> Iterator[str]:
    for key, then in reads.items():
        kind, _, name = key.partition(":")
        if kind in ("env", "options", "suffix") or paths.is_untracked(path := os.path.abspath(name)):
            continue
        if kind not in _PHRASES:
            yield f"it read {name}, which only a newer Stepwell can check"
        elif then == UNSTABLE:
            yield f"{name} changed while the step ran"
        elif (now := paths.state(kind, path)) != then and not (
            remote and _is_on_one_machine(kind, name, then, now)
        ):
            phrase = (
                "{} is gone" if now == MISSING else "{} now exists" if then == MISSING else _PHRASES[kind]
            )
            yield phrase.format(name)


def _is_on_one_machine(kind: str, name: str, there: str, here: str) -> bool:
    """Whether a path is outside the project and only on the cluster, or inside it and never sent there."""
    if os.path.isabs(name):
        return here == MISSING or (kind == "glob" and not os.path.isdir(glob_base(name)))
    if there != MISSING:
        return False
    if any(part.startswith(".") and part != ".." for part in name.split("/")):
        return True
    command = ["git", "check-ignore", "--quiet", "--", name]
    return bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 0
