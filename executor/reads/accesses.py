"""Deciding which of the paths that a step touched are its inputs, and which it made itself."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

from executor.reads.observer.events import FOLDER, PROJECT, stamp
from executor.reads.states import MISSING, UNSTABLE, Paths, belongs_to_a_tool, entries, files_below, glob_base

type Event = list[Any]  # [time, kind, name, detail], as the observer reports it.
type Input = tuple[str, str, str | None]  # A kind, a path, and its state unless the current one counts.

_MAX_FILES_OF_A_FOLDER = 256  # If more were read, the folder counts as a whole, to keep the record small.


class Accesses:
    """One attempt's events about paths. Times are in nanoseconds."""

    def __init__(self, events: Iterable[Event], paths: Paths, project: str, started: int) -> None:
        self._paths, self._project, self._started = paths, project, started
        self._first: dict[str, dict[str, tuple[int, Any]]] = defaultdict(dict)  # By kind and path.
        self._made: set[str] = set()  # Nothing at or below these was there for the step to read.
        self._written: set[str] = set()
        probed: set[str] = set()
        for time, kind, path, detail in events:
            if kind in ("replace", "modify"):
                self._add_write(kind, path, before=detail)
            elif kind == "returned":
                self._first[kind][path] = time, None
            elif kind in ("read", "handed", "mentioned", "word", "list", "glob", "link", "exists", "size"):
                caller, seen = detail
                probed.update([path] if caller != PROJECT else [])
                # Of tests, the last one counts, so that a step can wait for a file.
                is_wanted = kind in ("exists", "size") or path not in self._first[kind]
                if is_wanted and not self._is_library_housekeeping(kind, path, caller):
                    self._first[kind][path] = time, seen
        for path in probed & self._first["mentioned"].keys():  # The library did take that word for a folder.
            self._first["handed"].setdefault(path, self._first["mentioned"][path])
        self._written_in = {parent for path in self._written for parent in _parents(path)}

    def is_made(self, path: str) -> bool:
        """Whether the step itself made this path, so that it is scratch or output."""
        return bool(self._made) and (path in self._made or not self._made.isdisjoint(_parents(path)))

    def overwritten(self) -> list[str]:
        """Return the files that the step wrote without a look at what was there, if they are few."""
        seen = {path for kind in ("read", "exists", "size", "list") for path in self._first[kind]}
        blind = (path for path in self._made if path not in seen and seen.isdisjoint(_parents(path)))
        files = list(filter(os.path.isfile, blind))
        return files if len(files) <= _MAX_FILES_OF_A_FOLDER else []

    def inputs(self) -> Iterator[Input]:
        files = dict(self._files())
        for kind in ("handed", "word"):
            for path, (time, seen) in self._first[kind].items():
                if seen == FOLDER and not self.is_made(path):
                    yield from self._folder(path, time, files)
        yield from self._grouped(files)
        for kind in ("list", "glob"):
            for path, (_, seen) in self._first[kind].items():
                if not self.is_made(path):
                    yield kind, path, None if self._is_same_listing(kind, path, seen) else UNSTABLE
        yield from self._tests("exists", files)
        yield from self._tests("size", files)
        yield from (("link", path, None) for path in self._first["link"] if not self.is_made(path))

    def _add_write(self, kind: str, path: str, before: Any) -> None:
        if before == FOLDER and kind == "modify":  # A `mkdir` that did nothing.
            return
        self._written.add(path)
        was_read = self._first["read"].get(path, (0, None))[1] is not None
        if not was_read and (before is None or kind == "replace"):
            self._made.add(path)

    def _is_library_housekeeping(self, kind: str, path: str, caller: int) -> bool:
        """Whether a library was looking for its settings, or using its own temporary files."""
        if caller == PROJECT or kind == "word" or path.startswith(f"{self._project}/"):
            return False
        is_temporary = path.startswith((f"{tempfile.gettempdir()}/", "/dev/shm/"))
        return kind in ("exists", "size", "link") or (is_temporary and not self._was_named(path))

    def _was_named(self, path: str) -> bool:
        return any(
            each in self._first[kind] for kind in ("handed", "word") for each in (path, *_parents(path))
        )

    def _is_program_output(self, path: str) -> bool:
        """Whether a file on a command line changed, unseen, before any Python code read it."""
        if path not in self._first["word"] or path in self._written:
            return False
        later = self._first["read"][path][1] if path in self._first["read"] else stamp(path)
        return later != self._first["word"][path][1]

    def _files(self) -> Iterator[tuple[str, str | None]]:
        found = {
            path: seen
            for kind in ("word", "handed", "read")
            for path, (_, seen) in self._first[kind].items()
            if seen != FOLDER and (seen or kind == "read")
        }
        for path, seen in found.items():
            if self.is_made(path) or self._is_program_output(path):
                continue
            if path in self._written:  # If it was also read, its final state counts.
                yield from [(path, None)] if path in self._first["read"] else []
            elif (now := stamp(path)) == seen or (now and not os.path.isfile(path)):
                yield path, None
            elif now or not seen or seen[0] < self._started:  # Or else it came and went within the step.
                yield path, UNSTABLE

    def _folder(self, folder: str, since: int, files: dict[str, str | None]) -> Iterator[Input]:
        """Count a folder that native code may have read, but not what the step wrote in it."""
        is_too_wide = f"{self._project}/".startswith(f"{folder.rstrip('/')}/") or folder == os.getcwd()
        if (
            is_too_wide
            or folder in (tempfile.gettempdir(), "/dev/shm", os.path.expanduser("~"))
            or belongs_to_a_tool(folder)
        ):
            return
        if folder in self._written_in and not any(path.startswith(f"{folder}/") for path in files):
            return  # Python wrote there and read nothing, so it is an output folder.
        times = {
            path: seen[0] for path in files_below(folder, self._paths.is_wanted) if (seen := stamp(path))
        }
        if folder not in self._written_in and all(time < since for time in times.values()):
            yield "tree", folder, None
            return
        returned = self._first["returned"].get(folder, (float("inf"), None))[0]
        for path, time in times.items():
            if not (path in self._written or self.is_made(path) or since <= time <= returned):
                files.setdefault(path, None if time < since else UNSTABLE)

    def _grouped(self, files: dict[str, str | None]) -> Iterator[Input]:
        by_folder = defaultdict(list)
        for path in files:
            by_folder[os.path.dirname(path)].append(path)
        for folder, paths in by_folder.items():
            is_many = len(paths) > _MAX_FILES_OF_A_FOLDER and folder not in (self._project, *self._written_in)
            if is_many:
                yield "tree", folder, None
            for path in paths:
                if not is_many or files[path] or path.endswith(".py"):
                    yield "file", path, files[path]

    def _tests(self, kind: str, files: Container[str]) -> Iterator[Input]:
        by_folder = defaultdict(list)
        for path, (_, seen) in self._first[kind].items():
            is_covered = path in files or path in self._written or f"{self._project}/".startswith(f"{path}/")
            if not (is_covered or self.is_made(path) or self._is_program_output(path)):
                state = "file" if kind == "exists" and seen == 0 else MISSING if seen is None else str(seen)
                by_folder[os.path.dirname(path)].append((kind, path, state))
        for folder, tests in by_folder.items():
            is_many = kind == "exists" and len(tests) > _MAX_FILES_OF_A_FOLDER
            yield from [("list", folder, None)] if is_many else tests

    def _is_same_listing(self, kind: str, path: str, seen: list[str] | None) -> bool:
        base = path if kind == "list" else glob_base(path)
        then = {os.path.join(base, name) for name in seen or ()}
        differing = self._paths.shown(then ^ set(entries(kind, path) or ()), base)
        return all(each in self._written or self.is_made(each) for each in differing)


def _parents(path: str) -> Iterator[str]:
    while (end := path.rfind("/")) > 0:
        yield (path := path[:end])
