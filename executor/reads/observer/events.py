"""The log of events, and the rules for which paths and which callers belong in it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections import namedtuple
from posix import stat as _stat  # `os.stat` itself is observed.
from stat import S_ISDIR
from types import FrameType

TYPE_CHECKING = False  # Importing `typing` would slow the start of every program.
if TYPE_CHECKING:
    from typing import Any

CONFIG_VARIABLE = "_STEPWELL_OBSERVER"
# `skipped` folders are never reported, and `system` folders only where they lie in the `project`. Each ends
# in a slash. `own` is where Stepwell's packages are. A `built_in` step reports only what users' code does.
Config = namedtuple("Config", "file project skipped system own built_in declared salt")

PROJECT, LIBRARY, STDLIB, IMPORTS, EXECUTOR, OWN = range(1, 7)
FOLDER = "folder"

_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "__pycache__", ".git"}
_DATA_FOLDERS = ("/dev/shm/", "/run/media/")  # They lie in system folders.
_STDLIB = os.path.dirname(os.__file__) + "/"
# Standard modules that look at code or at installed packages, as for an import or a traceback.
_IMPORT_MODULES = (
    *("importlib._bootstrap", "importlib/_bootstrap", "importlib/metadata", "zipimport", "runpy", "site.py"),
    *("site>", "linecache", "inspect.py", "multiprocessing/spawn", "modulefinder"),
)
# Standard functions whose own accesses say nothing, or are reported as a whole.
_SILENT = {"makedirs", "mkdir", "rmtree", "which", "_mkstemp_inner", "_get_default_tempdir"}
_SILENT |= {"_iglob", "select_from", "_select_from", "_iterate_directories", "select_wildcard"}
_SILENT |= {"select_recursive", "select_exists"}


def stamp(path: str) -> Any:
    """Return a value that changes whenever the file does: FOLDER for a folder, and None if it is missing."""
    try:
        stat = _stat(path)
    except (OSError, ValueError):
        return None
    return FOLDER if S_ISDIR(stat.st_mode) else [stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size]


def is_skipped(config: Config, path: str) -> bool:
    inside = f"{path}/"
    if inside.startswith(config.skipped) or not _LIBRARY_FOLDERS.isdisjoint(path.split("/")):
        return True
    return inside.startswith(config.system) and not inside.startswith((config.project, *_DATA_FOLDERS))


class Log:
    """Events are `[time, kind, name, detail]`. Child processes append theirs to a file, one to a line."""

    config: Config

    def __init__(self) -> None:
        self.is_open = False
        self.seen: dict[tuple[str, str], Any] = {}
        self.assigned: set[str] = set()  # The variables that this process has set.
        self._events: list[Any] | None = None
        self._pid = 0
        self._kinds: dict[str, int] = {}

    def open(self, config: Config, events: list[Any] | None) -> None:
        self.config, self._events, self._pid = config, events, os.getpid()
        self.seen, self.assigned, self.is_open = {}, set(), True

    def close(self) -> None:
        self.is_open = False

    def add(self, kind: str, name: str, detail: Any = None) -> None:
        self.seen[kind, name] = detail
        event = [time.time_ns(), kind, name, detail]
        if self._events is not None and os.getpid() == self._pid:
            self._events.append(event)
            return
        with contextlib.suppress(FileNotFoundError):  # This process has outlived the attempt.
            descriptor = os.open(self.config.file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, f"{json.dumps(event)}\n".encode())
            finally:
                os.close(descriptor)

    def path(self, given: Any) -> str | None:
        """Return the absolute path, or None if it is not one to report."""
        try:
            text = os.fsdecode(given)
            path = os.path.abspath(text)
        except (TypeError, ValueError, OSError):  # A file descriptor, or a deleted working directory.
            return None
        if not text or path == self.config.file or is_skipped(self.config, path):
            return None
        if text.startswith("..") and ("relative", path) not in self.seen:
            self.add("relative", path)
        return path

    def kind_of(self, filename: str) -> int:
        """Say whose code a file is."""
        if filename not in self._kinds:
            self._kinds[filename] = self._classify(filename)
        return self._kinds[filename]

    def owner(self, frame: FrameType) -> int:
        filename = frame.f_code.co_filename
        if filename in ("<string>", "<stdin>"):  # From `python -c`, `exec` or a generated method.
            file = frame.f_globals.get("__file__")
            return (
                self.kind_of(file) if isinstance(file, str) else STDLIB if self.config.built_in else PROJECT
            )
        return self.kind_of(filename)

    def caller(self, frame: FrameType | None) -> int | None:
        """Say who made an access: the PROJECT, or a LIBRARY on its behalf. None if it does not count."""
        found, built_in = PROJECT, self.config.built_in
        if frame is None:  # The interpreter itself.
            return None
        while frame:
            owner, function = self.owner(frame), frame.f_code.co_name
            if owner == PROJECT:
                return found
            if owner == EXECUTOR:  # `execute` is what calls the step. All else is Stepwell's own work.
                return LIBRARY if function == "execute" and not built_in else None
            if owner == IMPORTS and function == "_run_code":  # The bottom of `python -m LIBRARY`.
                break
            # `linecache` serves tracebacks, but a project that calls it is reading data by the line.
            if "linecache" in frame.f_code.co_filename and owner == IMPORTS:
                frame = frame.f_back
                if frame and ("linecache" in frame.f_code.co_filename or self.owner(frame) == PROJECT):
                    continue
                return None
            # `get_data` also serves `pkgutil`. In an import, its caller is the import system too.
            if (owner == IMPORTS and function != "get_data") or (owner == STDLIB and function in _SILENT):
                if function != "_main":  # The bottom of a spawned child.
                    return None
                break
            if owner == OWN and built_in:
                return None
            if owner in (LIBRARY, OWN):
                found = LIBRARY
            frame = frame.f_back
        return None if built_in else LIBRARY

    def _classify(self, filename: str) -> int:
        is_frozen = filename.startswith("<frozen ")
        if is_frozen or (filename.startswith(_STDLIB) and "-packages/" not in filename):
            module = filename[len("<frozen " if is_frozen else _STDLIB) :]
            return IMPORTS if module.startswith(_IMPORT_MODULES) else STDLIB
        if filename.startswith("<"):
            return PROJECT if filename.startswith("<ipython") else LIBRARY
        if filename.startswith(self.config.own):
            return EXECUTOR if filename.startswith(self.config.own[0]) else OWN
        return LIBRARY if is_skipped(self.config, os.path.abspath(filename)) else PROJECT


def outer_frame() -> FrameType | None:
    """Return the nearest frame outside the observer."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


log = Log()
