"""Checking, before a result is served, that what its step read is still as it was."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from executor.declare.sources import Source
from executor.reads import Reads
from executor.reads.states import (
    MISSING,
    OPTIONS,
    UNSTABLE,
    Paths,
    glob_base,
    is_untracked,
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
    `sources` are the step's, pinned, and `untracked` is the setting. A step that ran `remote` saw neither this
    shell's variables nor this machine's disk, so it is compared only on its declared variables, the
    project, and the paths outside the project that exist here too.
    """
    return next(_changes(reads, env, remote, sources, untracked), None)


def _changes(
    reads: Reads, env: Mapping[str, str], remote: bool, sources: Sequence[Source], untracked: Sequence[str]
) -> Iterator[str]:
    declared_then = reads.get(OPTIONS, "").split()
    for name in env if OPTIONS in reads else ():
        if name not in declared_then and variable_state(name, env) and not is_untracked(name, untracked):
            yield f"the variable {name} changed"
    paths = Paths(os.getcwd(), untracked)
    # Variables come first, since they cost nothing to compare.
    for key in sorted(reads, key=lambda key: not key.startswith("env:")):
        (kind, _, name), then = key.partition(":"), reads[key]
        if kind == "env":
            is_known_here = not remote or name in env or name in declared_then
            if is_known_here and not is_untracked(name, untracked):
                now = variable_state(
                    name, {**os.environ, **env} if name.endswith("*") or name in env else os.environ
                )
                if now != then and (now or then != MISSING):  # Setting a secret changes nothing.
                    yield f"the variable {name} changed"
        elif kind == "suffix":
            for source in (source for source in sources if source.pinned.startswith(name)):
                if suffix_states(sources)[key] != then:
                    yield f"the suffix of {source.location} changed"
        elif kind in _PHRASES and not paths.is_untracked(path := os.path.abspath(name)):
            if then == UNSTABLE:
                yield f"{name} changed while the step ran"
            elif (now := paths.state(kind, path)) != then:
                if not (remote and _is_on_one_machine_only(kind, name, then, now)):
                    phrase = "{} is gone" if now == MISSING else "{} now exists" if then == MISSING else None
                    yield (phrase or _PHRASES[kind]).format(name)
        elif kind not in _PHRASES and key != OPTIONS:
            yield f"it read {name}, which only a newer Stepwell can check"


def _is_on_one_machine_only(kind: str, name: str, there: str, here: str) -> bool:
    """Whether a path is outside the project and only on the cluster, or inside it and never sent there."""
    if os.path.isabs(name):
        return here == MISSING or (kind == "glob" and not os.path.isdir(glob_base(name)))
    if there != MISSING:
        return False
    if any(part.startswith(".") and part != ".." for part in name.split("/")):
        return True
    command = ["git", "check-ignore", "--quiet", "--", name]
    return bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 0
