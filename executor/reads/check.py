"""Checking, before a result is served, that what its step read is still as it was."""

import os
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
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
    holds_only_secrets,
    is_untracked,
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
    # The cheapest comparisons come first.
    changes = chain(
        _variable_changes(reads, env, remote, untracked),
        _suffix_changes(reads, sources),
        (change for _, _, change in _path_changes(reads, remote, untracked)),
    )
    return next(changes, None)


def missed(reads: Reads, sent: Container[str], untracked: Sequence[str] = ()) -> str | None:
    """Name a path of the project that a step saw otherwise than it is, since only `sent` was uploaded."""
    paths = _SentPaths(os.getcwd(), untracked, sent)
    for kind, name, _ in _path_changes(reads, True, untracked):
        is_in_project = kind in _PHRASES and not os.path.isabs(name)
        if is_in_project and paths.state(kind, os.path.abspath(name)) == reads[f"{kind}:{name}"]:
            return name
    return None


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


def _path_changes(reads: Reads, remote: bool, untracked: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield the kind and name of each path that is not as it was read, with the difference in words."""
    paths, public = Paths(os.getcwd(), untracked), _PublicPaths(os.getcwd(), untracked)
    for key, then in reads.items():
        kind, _, name = key.partition(":")
        if kind in _NOT_PATHS_TO_CHECK or paths.is_untracked(path := os.path.abspath(name)):
            continue
        if kind not in _PHRASES:
            yield kind, name, f"it read {name}, which only a newer Stepwell can check"
        elif then == UNSTABLE:
            yield kind, name, f"{name} changed while the step ran"
        elif (now := paths.state(kind, path)) != then:
            is_lacking = now == MISSING or (kind == "glob" and not os.path.isdir(glob_base(path)))
            if remote and (is_lacking if os.path.isabs(name) else public.state(kind, path) == then):
                continue
            phrase = "{} is gone" if now == MISSING else "{} now exists" if then == MISSING else None
            yield kind, name, (phrase or _PHRASES[kind]).format(name)


class _PublicPaths(Paths):
    """The project without what no step misses on a cluster: secrets, and hidden names in a listing."""

    def state(self, kind: str, path: str) -> str:
        return MISSING if holds_only_secrets(path) else super().state(kind, path)

    def is_wanted(self, path: str) -> bool:
        is_private = os.path.basename(path).startswith(".") or holds_only_secrets(path)
        return super().is_wanted(path) and not is_private


class _SentPaths(Paths):
    """The project as a cluster has it. `sent` holds the files that were uploaded, and their folders."""

    def __init__(self, folder: str, untracked: Sequence[str], sent: Container[str]) -> None:
        super().__init__(folder, untracked)
        self._sent = sent

    def state(self, kind: str, path: str) -> str:
        return super().state(kind, path) if kind == "glob" or path in self._sent else MISSING

    def is_wanted(self, path: str) -> bool:
        return path in self._sent and super().is_wanted(path)
