"""Reports files that are opened, tested, listed, run or written, through audit hooks and `os.stat`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from posix import readlink as _readlink
from posix import stat as _stat
from types import CodeType

from . import variables
from .events import CONFIG_VARIABLE, FOLDER, PROJECT, STDLIB, log, outer_frame, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_STARTUP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "startup")
_EXISTENCE_TESTS = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
_RESOLVERS = {"realpath", "resolve"}


@functools.lru_cache(maxsize=None)  # An audit hook cannot be removed, so it is added once.
def install() -> None:
    sys.addaudithook(_on_audit)
    tests = dict.fromkeys(("stat", "lstat", "access"), _tested)
    for name, report in {**tests, "readlink": _followed, "open": _opened_by_os}.items():
        original = getattr(os, name)
        setattr(os, name, observed := _Observed(original, report))
        for group in (
            os.supports_fd,
            os.supports_dir_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            group.update([observed] if original in group else [])


class _Observed:
    """Stands in for a function of `os` with no audit event, or one without `dir_fd`. It is no method."""

    def __init__(self, original: Any, report: Callable[..., None]) -> None:
        self._original, self._report = original, report
        self.__name__, self.__qualname__, self.__module__ = original.__name__, original.__name__, "os"

    def __call__(self, path: Any, *args: Any, **options: Any) -> Any:
        if log.is_open and (absolute := log.path(_beside(options.get("dir_fd"), path))):
            self._report(absolute, self.__name__, *args)
        return self._original(path, *args, **options)

    def __reduce__(self) -> str:
        return self.__name__


def _beside(dir_fd: int | None, path: Any) -> Any:
    """Return the path that a name relative to an open folder stands for. Only Linux can tell."""
    try:
        return (
            path if dir_fd is None else os.path.join(_readlink(f"/proc/self/fd/{dir_fd}"), os.fsdecode(path))
        )
    except (OSError, TypeError):
        return None


def _on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS and log.is_open:
        _HANDLERS[event](*arguments)


def _first(kind: str, given: Any, detail: Callable[[str], Any] = stamp) -> None:
    """Report the first access of this kind to a path, if the step made it."""
    if (path := log.path(given)) and (kind, path) not in log.seen and (caller := log.caller(outer_frame())):
        log.add(kind, path, [caller, detail(path)])


def _opened(path: Any, mode: Any, flags: int) -> None:
    if isinstance(path, str) and path.endswith(".pyc"):
        _remove_stale_bytecode(path)
    access, truncates = flags & os.O_ACCMODE, bool(flags & os.O_TRUNC)
    if access != os.O_WRONLY and not truncates:
        _first("read", path)
    if access != os.O_RDONLY:
        _written(path, "replace" if truncates else "modify")


def _opened_by_os(path: str, function: str, flags: int = os.O_RDONLY, *_: Any) -> None:
    _opened(path, None, flags)


def _remove_stale_bytecode(path: str) -> None:
    """A .pyc survives an edit of the same size within a second, and would run in place of the edit."""
    folder, name = os.path.split(path)
    source = os.path.join(os.path.dirname(folder), f"{name.partition('.')[0]}.py")
    if folder.endswith("__pycache__") and log.kind_of(source) == PROJECT:
        with contextlib.suppress(OSError):
            if _stat(source).st_ctime_ns >= _stat(path).st_mtime_ns:
                os.unlink(path)


def _written(given: Any, kind: str = "replace", dir_fd: int | None = None) -> None:
    if dir_fd in (None, -1) and (path := log.path(given)) and (kind, path) not in log.seen:
        log.add(kind, path, stamp(path))


def _renamed(source: Any, target: Any, source_fd: int, target_fd: int) -> None:
    _written(source, dir_fd=source_fd)
    _written(target, dir_fd=target_fd)


def _linked(source: Any, link: Any, *_: Any) -> None:
    _first("handed", source)
    _written(link)


def _tested(path: str, function: str, *_: Any) -> None:
    frame = outer_frame()
    if not (caller := log.caller(frame)):
        return
    callers = set()
    while frame and log.owner(frame) == STDLIB:
        callers.add(frame.f_code.co_name)
        frame = frame.f_back
    if _RESOLVERS.isdisjoint(callers):
        kind = "size" if function != "access" and _EXISTENCE_TESTS.isdisjoint(callers) else "exists"
        found = stamp(path)
        detail = [caller, found if found in (None, FOLDER) else found[-1] if kind == "size" else 0]
        if log.seen.get((kind, path)) != detail:
            log.add(kind, path, detail)


def _followed(path: str, *_: Any) -> None:
    _first("link", path)


def _listed(path: Any) -> None:
    path = _beside(path, ".") if isinstance(path, int) else "." if path is None else path
    _first("list", path, lambda folder: _quietly("list", folder, os.listdir))


def _globbed(pattern: Any, recursive: bool, root: Any = None, dir_fd: Any = None) -> None:
    text = os.fsdecode(pattern) if recursive else os.fsdecode(pattern).replace("**", "*")
    if dir_fd is None:
        escaped = "".join(f"[{char}]" if char in "*?[" else char for char in os.fsdecode(root or ""))
        _first("glob", os.path.join(escaped, text), lambda found: _quietly("glob", found, glob_matches))


def glob_matches(pattern: str) -> list[str]:
    import glob

    return glob.glob(pattern, recursive=True)


def _quietly(kind: str, path: str, function: Callable[[str], list[str]]) -> list[str] | None:
    log.seen[kind, path] = None  # Or this look would be reported too, without end.
    try:
        return function(path)
    except (OSError, ValueError):
        return None


def _connected(database: Any) -> None:
    name = os.fsdecode(database) if isinstance(database, (str, bytes, os.PathLike)) else ""
    name = name[len("file:") :].partition("?")[0] if name.startswith("file:") else name
    if name and name != ":memory:":
        _first("read", name)
        _written(name, "modify")


def child_variables(python_path: str | None) -> dict[str, str]:
    """Return the variables with which a Python reports to this log, given its own PYTHONPATH."""
    entries = [entry for entry in (python_path or "").split(os.pathsep) if entry]
    entries = entries if _STARTUP in entries else [_STARTUP, *entries]
    return {"PYTHONPATH": os.pathsep.join(entries), CONFIG_VARIABLE: json.dumps(log.config)}


def _started(argv: Any, folder: Any = None, env: Any = None) -> None:
    if log.caller(outer_frame()):
        log.add("program", "")
        if env is None or type(env) is dict:  # The step may have replaced PYTHONPATH.
            env = os.environ if env is None else env
            env.update(child_variables(os.fsdecode(env.get("PYTHONPATH", ""))))
        given = ["-c", argv] if isinstance(argv, (str, bytes, os.PathLike)) else argv
        words, folder = list(map(os.fsdecode, given)), os.fsdecode(folder or "")
        for script in [word for word in paths_among(words) if word.endswith((".sh", ".bash"))]:
            with contextlib.suppress(OSError), open(os.path.join(folder, script), errors="replace") as file:
                words += ["-c", file.read()]  # A shell script is more command lines.
        for word in paths_among(words):
            _first("word", os.path.join(folder, word))
        for name in variables.expanded_in(words):
            variables.read(name)


def paths_among(words: Iterable[str]) -> list[str]:
    """Return each part of a command line that could be a path, with those in the text after `-c`."""
    import re

    found, before = [], ""
    for word in words:
        found += [word, *re.split(r"[=,@]", word)]
        if before in ("-c", "-lc", "-ec"):
            script = re.sub(r"(^|\s)#.*", " ", word)
            found += re.findall(r"[^\s\"'`=,;&|<>()]+", script) + re.findall(r"[\"']([^\"'\n]+)[\"']", script)
        before = word
    paths = [word for word in dict.fromkeys(found) if word and len(word) < 4096 and "\n" not in word]
    return paths + [match for word in paths if is_glob(word) for match in glob_matches(word)]


def is_glob(text: str) -> bool:
    """Whether text is a pattern of file names, such as `data/*.csv`, and not a regular expression."""
    return "*" in text and " " not in text and os.path.splitext(text)[1][1:].isalnum()


def ran(code: CodeType, module: str | None = None) -> None:
    """Report that a piece of the project's code ran. `module` is the one being imported, if any."""
    if path := log.path(code.co_filename):
        name = getattr(code, "co_qualname", code.co_name)
        # Only a worker and its multiprocessing children run the code that was hashed.
        log.add("code", path, [stamp(path), name, module, "executor.worker" in sys.modules])


def _executed(code: Any) -> None:
    # Later versions report through `calls`, which knows the module's name.
    if not hasattr(sys, "monitoring") and log.kind_of(getattr(code, "co_filename", "<")) == PROJECT:
        ran(code)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "glob.glob/2" if sys.version_info >= (3, 10) else "glob.glob": _globbed,
    "pathlib.Path.glob": lambda root, pattern: _globbed(pattern, True, root),
    "pathlib.Path.rglob": lambda root, pattern: _globbed(f"**/{pattern}", True, root),
    "sqlite3.connect": _connected,
    "ctypes.dlopen": lambda name: _first("handed", name),
    "os.mkdir": lambda path, mode, dir_fd: _written(path, "modify", dir_fd),
    "os.remove": lambda path, dir_fd: _written(path, dir_fd=dir_fd),
    "os.truncate": lambda path, size: _written(path, "modify"),
    "os.rename": _renamed,
    "os.link": _linked,
    "os.symlink": _linked,
    "shutil.rmtree": lambda path, *_: _written(path),
    "subprocess.Popen": lambda program, argv, folder, env: _started(argv, folder, env),
    "os.posix_spawn": lambda program, argv, env: _started(argv),
    "os.exec": lambda program, argv, env: _started(argv),
    "os.system": _started,
    "exec": _executed,
}
