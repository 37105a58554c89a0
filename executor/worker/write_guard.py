"""Watch what a step's Python code writes: refuse writes to its inputs, and list the files that it creates.

Permissions would not stop root, and `shutil.copy` would carry them over to a step's own copies. Native code
passes unseen, so `Input` checks again afterwards. An outside program's Python loads this file too. That may
be old and need not have Stepwell, so this uses the standard library alone.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, the positions of the paths that it changes and of their `dir_fd`s.
_CHANGES = {
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, 1)],
}


@dataclass
class _Guard:
    top: str  # The step's folder, with a slash. Files are listed by their paths from there.
    own: tuple[str, ...]
    journal: str
    listed: set[str] = field(default_factory=set)
    inputs: dict[str, str] = field(default_factory=dict)  # The name of each, by its real path with a slash.
    sources: tuple[str, ...] = ()  # Real paths, each with a slash.

    def check(self, path: str) -> None:
        if (folder := next(filter(f"{path}/".startswith, self.inputs), None)) and not is_lock_file(path):
            problem = f"A step cannot change its input {self.inputs[folder]}. Copy what you need to ctx.out"
            raise PermissionError(errno.EROFS, problem, path)

    def note(self, path: str) -> None:
        if path.startswith(self.own) and path not in self.listed:
            self.listed.add(path)
            with contextlib.suppress(OSError), open(self.journal, "a") as journal:
                journal.write(json.dumps(path[len(self.top) :]) + "\n")


_guard: _Guard | None = None  # An audit hook belongs to the process, and cannot be removed.


@contextlib.contextmanager
def guarding(output: os.PathLike[str], journal: str, sources: Iterable[str] = ()) -> Iterator[None]:
    """Guard the attempt that writes to `output`. `journal` gets a line for each file that it creates."""
    global _guard
    _install()
    out = os.path.realpath(output)
    _guard = _Guard(f"{os.path.dirname(out)}/", (f"{out}/", f"{out}.work/checkpoints/"), journal)
    _guard.sources = tuple(f"{os.path.realpath(source)}/" for source in sources)
    try:
        yield
    finally:
        _guard = None


def protect(folder: os.PathLike[str], name: str) -> None:
    """Refuse writes below `folder`, which holds the input `name`, for the rest of the attempt."""
    if _guard:
        _guard.inputs = _guard.inputs | {f"{os.path.realpath(folder)}/": name}  # Threads may be reading it.


def child_variables() -> dict[str, str]:
    """The variables with which `command`'s start-up hook guards the same inputs in a Python program."""
    if not (_guard and (_guard.inputs or _guard.sources)):
        return {}
    return {"_STEPWELL_WRITE_GUARD": json.dumps([__file__, _guard.inputs, _guard.sources])}


def is_lock_file(path: str) -> bool:
    """Whether a file holds no data, and only lets readers take turns, as SQLite's and `filelock`'s do."""
    if path.endswith((".lock", "-wal")):
        with contextlib.suppress(FileNotFoundError):
            return not os.stat(path).st_size
        return True
    return path.endswith("-shm")


def guard_this_process(inputs: dict[str, str], sources: list[str]) -> None:
    global _guard
    _install()
    _guard = _Guard("", (), "", inputs=inputs, sources=tuple(sources))


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (guard := _guard) is None:
        return
    if (event == "open" and arguments[2] & _WRITES) or event == "os.truncate":
        if isinstance(arguments[0], int):
            return
        path = os.path.realpath(os.fsdecode(arguments[0]))
        if event == "open" and arguments[2] & os.O_CREAT:
            guard.note(path)
        elif sys._getframe(1).f_code.co_filename.endswith("/memmap.py"):
            return  # By default NumPy maps a file for writing, though most callers only read it.
        guard.check(path)
    elif event == "open" and "datasets" in sys.modules and str(arguments[0]).endswith("/state.json"):
        # `load_from_disk` is reading this, and `map` and `shuffle` would write their caches beside it.
        disable = getattr(sys.modules["datasets"], "disable_caching", None)  # Projects use that name too.
        if disable and os.path.realpath(arguments[0]).startswith((*guard.inputs, *guard.sources)):
            disable()
    elif event in _CHANGES and guard.inputs:
        for path, dir_fd in ((arguments[i], arguments[j]) for i, j in _CHANGES[event]):
            if not isinstance(path, int) and dir_fd in (None, -1):
                parent, name = os.path.split(os.fsdecode(path).rstrip("/"))  # These act on a link itself.
                guard.check(os.path.normpath(os.path.join(os.path.realpath(parent), name)))
