"""The folders that records name: what each is for, and which of its files Stepwell wrote."""

import contextlib
import functools
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from executor.gc.attempts import Attempt
from executor.store.files import Disk, Files, Stat, native
from executor.store.holds import Retirement

_DRAFT = re.compile(r"(checkpoints/)?\.draft-")  # A write of Stepwell's own that was cut off.
_UNFINISHED = re.compile(r"tmp\w{8}/|checkpoints/")  # An outside program's folders, and checkpoints.
_CLOCK_SKEW_SECONDS = 2


class Kind(StrEnum):
    """What a folder is for. The first group stays, and the second is garbage."""

    IN_USE = "in use"
    OUTPUT = "current outputs"
    RESUMABLE = "checkpoints to resume from"
    LABELLED = "labelled checkpoints"
    LOG = "logs and histories"
    FOREIGN = "files that may not be Stepwell's"
    UNREPLACED = "outputs not yet replaced"
    EARLIER = "earlier versions"
    OTHERS = "other projects' results"
    PARTIAL = "partial outputs"

    UNREACHED = "not reached"
    SUPERSEDED = "superseded outputs"
    SPENT = "spent checkpoints"
    COPY = "extra regional copies"
    DEAD = "dead attempts"
    SCRATCH = "scratch on this machine"
    FETCHED = "fetched to this machine"

    @functools.cached_property
    def rank(self) -> int:
        return list(Kind).index(self)

    @functools.cached_property
    def is_garbage(self) -> bool:
        return self.rank >= Kind.UNREACHED.rank


# These stay unless they are asked for by these names.
OPTIONAL = {
    "unreplaced": Kind.UNREPLACED,
    "earlier-versions": Kind.EARLIER,
    "other-projects": Kind.OTHERS,
    "partial": Kind.PARTIAL,
}


class Folder(NamedTuple):
    """A classified folder. `owns` says whether its step wrote a file in it, given the relative path."""

    kind: Kind
    step: str
    files: Files
    key: str
    owns: Callable[[str, Stat], bool] = lambda name, stat: True
    retires: Retirement | None = None  # What must be retired before its files are deleted.
    may_own: Callable[[str, Stat], bool] = lambda name, stat: False  # Likely, but it could be a user's.


def top(key: str) -> str:
    return key.partition("/")[0]


def recorded(
    kind: Kind, attempt: Attempt, files: Files, key: str, sizes: dict[str, int], retires: Retirement | None
) -> Folder:
    """A folder whose files are on record. One that has grown or been edited since is somebody else's."""
    latest = math.inf
    if attempt.stopped is not None and _is_original_since(files, attempt.stopped):
        latest = attempt.stopped + _CLOCK_SKEW_SECONDS

    def owns(name: str, stat: Stat) -> bool:
        if not stat.is_link:
            return stat.size <= sizes.get(name, -1) and stat.modified <= latest
        # Links out of a folder are never committed. What lies behind the others is listed under their name.
        path = files.local(key)
        stays_inside = path and os.path.realpath(path / name).startswith(f"{os.path.realpath(path)}/")
        return bool(stays_inside) and (name in sizes or any(it.startswith(f"{name}/") for it in sizes))

    return Folder(kind, attempt.claim.name, files, key, owns, retires)


def leftovers(
    attempt: Attempt, files: Files, created: Callable[[str], bool], is_home: bool = True
) -> Iterator[Folder]:
    """The folders of files that an ended attempt never recorded.

    A file's times can only show that it is not the attempt's own. `created` says that it is, given its key.
    Only its home store gets its output and checkpoints.
    """
    claim, stopped = attempt.claim, attempt.stopped or 0

    def is_from_attempt(_: str, stat: Stat) -> bool:
        was_copied = isinstance(files, Disk) and not _is_original_since(files, stopped)
        return claim.started - 1 <= stat.modified <= stopped if was_copied else stat.changed <= stopped

    def is_left_over(name: str, stat: Stat) -> bool:
        is_ours = _DRAFT.match(name) or (_UNFINISHED.match(name) and (is_home or name.startswith("tmp")))
        return bool(is_ours) and is_from_attempt(name, stat)

    def dead(key: str, may_own: Callable[[str, Stat], bool]) -> Folder:
        def owns(name: str, stat: Stat) -> bool:
            return may_own(name, stat) and bool(_DRAFT.match(name) or created(f"{key}/{name}"))

        return Folder(Kind.DEAD, claim.name, files, key, owns, may_own=may_own)

    if is_home and not attempt.commit:
        yield dead(claim.folder, is_from_attempt)
    yield dead(claim.work, is_left_over)


def journal(attempt: Attempt, files: Files) -> Callable[[str], bool]:
    """Whether the attempt is known to have created a file, given its key. The list is read on first use."""
    keys: list[set[str]] = []

    def is_listed(key: str) -> bool:
        keys[:] = keys or [_journal(attempt, files)]
        return key in keys[0]

    return is_listed


def _journal(attempt: Attempt, files: Files) -> set[str]:
    found = set()
    for line in (files.read(attempt.claim.journal) or b"").splitlines():
        with contextlib.suppress(ValueError):  # A kill or a full disk cut it short.
            found.add(f"{top(attempt.claim.folder)}/{native(json.loads(line))}")
    return found


def _is_original_since(files: Files, moment: float) -> bool:
    """Whether `files` is a store on a disk that was not copied since, which would give new file times."""
    try:
        return isinstance(files, Disk) and os.stat(files.url("stepwell-store.json")).st_ctime <= moment
    except (FileNotFoundError, NotADirectoryError):
        return False
