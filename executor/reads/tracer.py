"""`Tracer`: records what one attempt reads."""

import glob
import json
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from typing import Any, ClassVar, Self

from executor.config.settings import Settings
from executor.declare.sources import Source
from executor.declare.steps import Options, StepFunction
from executor.reads import Reads, observer, scope
from executor.reads.accesses import Accesses, Event
from executor.reads.code import unhashed_code
from executor.reads.observer.events import CONFIG_VARIABLE, PROJECT, is_skipped, stamp
from executor.reads.observer.files import child_variables, paths_among
from executor.reads.observer.variables import expanded_in, salted
from executor.reads.states import (
    FORWARDED,
    MISSING,
    OPTIONS,
    UNSTABLE,
    Paths,
    is_credential_file,
    is_untracked,
    short,
    suffix_states,
    variable_state,
)
from executor.store.files import local_path
from stepwell_common import secrets

# Every worker has these loaded.
_OWN_LIBRARIES = {
    "executor",
    "stepwell_common",
    "stepwell_hooks",
    "cloudpickle",
    "psutil",
    "yaml",
    "sitecustomize",
}
_INTERPRETER_VARIABLE = re.compile(r"PYTHON\w+|LC_\w+|LANG|TZ|LD_PRELOAD")


@dataclass(frozen=True)
class Call:
    """What the step's hash and options already say, and so what need not be recorded."""

    function: StepFunction[...]
    identity: dict[str, Any]
    sources: Sequence[Source]
    how: Options
    code: Mapping[str, bytes]  # The project's files that the worker runs from memory, by path.
    forwarded: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """An outside program that the step is about to start."""

    words: Sequence[str] = ()
    files: Collection[str] = ()  # Those that are hashed.
    variables: Collection[str] = ()  # Those that it is given.
    original: Callable[[str], str] = field(default=str)  # The path that a temporary copy stands for.


class Tracer:
    """Observes the step that runs inside it, and its child processes, which report to the file `log`."""

    current: ClassVar["Tracer | None"] = None
    # A warm call may use whatever earlier calls left in memory.
    _earlier: ClassVar[dict[str, Reads]] = {}

    def __init__(self, call: Call, settings: Settings, log: str) -> None:
        self._call, self._untracked, self._folder = call, settings.untracked, os.getcwd()
        common, body = (
            scope.observer_config(self._folder, settings),
            getattr(call.function.body, "__code__", None),
        )
        is_built_in = bool(body and body.co_filename.startswith(common.own))
        self._config = common._replace(file=log, built_in=is_built_in, declared=tuple(call.how.variables))
        self._paths = Paths(self._folder, settings.untracked)
        # The built-in steps share a process, but no data.
        self._sharing = call.function.__qualname__ if self._config.built_in else call.function.warm or ""
        self._events: list[Event] = []
        self._child_events: list[Event] = []
        self._log_offset = 0
        self._program: Program | None = None

    @staticmethod
    def prepare(settings: Settings) -> None:
        """Do once, before a worker forks, what each attempt would otherwise do."""
        observer.start(scope.observer_config(os.getcwd(), settings), [])
        observer.stop()
        _uses_a_library(len(sys.modules))

    def __enter__(self) -> Self:
        # The raw bytes, since decoding them takes 100 times as long.
        self._raw_environment: dict[bytes, bytes] = os.environ._data.copy()  # type: ignore[attr-defined]
        self._replaced = {name: os.environ.get(name) for name in ("PYTHONPATH", CONFIG_VARIABLE)}
        self._started, Tracer.current = time.time_ns(), self
        observer.start(self._config, self._events)
        os.environ.update(child_variables(self._replaced["PYTHONPATH"]))
        return self

    def __exit__(self, *_: object) -> None:
        observer.stop()
        Tracer.current = None
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if self._read_log():
            os.unlink(self._config.file)
        if getattr(self._call.function, "warm", False):
            self._earlier[self._sharing] = self._observed()

    def expect(self, program: Program) -> dict[str, str]:
        """Count what a program's command line names. Returns the variables to start it with."""
        self._program, now = program, time.time_ns()
        self._events.append([now, "program", "", None])
        for word in paths_among(program.words):
            if not is_skipped(self._config, path := os.path.abspath(word)):
                self._events.append([now, "word", path, [PROJECT, stamp(path)]])
                self._events += [[now, "relative", path, None]] if word.startswith("..") else []
        expanded = set(expanded_in(program.words)).difference(program.variables)
        self._events += [[now, "variable", name, None] for name in expanded]
        return {CONFIG_VARIABLE: json.dumps(self._config._replace(built_in=False))}

    def reads(self) -> Reads:
        """Return what the step has read so far."""
        if Tracer.current is self:
            self._read_log()
        files = [source for source in self._call.sources if source.is_copied and source.is_file]
        return dict(sorted((self._observed() | self._declared_variables() | suffix_states(files)).items()))

    def _observed(self) -> Reads:
        events = sorted([*self._events, *self._child_events], key=lambda event: event[0])
        found = dict(self._path_reads(events)) | dict(self._variable_reads())
        for key, state in self._earlier.get(self._sharing, {}).items():
            found[key] = state if found.get(key, state) == state else UNSTABLE
        return found

    def _read_log(self) -> bool:
        """Take in what child processes have reported since the last call. Returns whether any ever has."""
        if not stamp(self._config.file):
            return False
        with open(self._config.file, "rb") as file:
            file.seek(self._log_offset)
            for line in (line for line in file if line.endswith(b"\n")):
                self._log_offset += len(line)
                self._child_events += self._in_original_paths(json.loads(line))
        return True

    def _in_original_paths(self, event: Event) -> list[Event]:
        time, kind, name, detail = event
        if not self._program or kind in ("variable", "program") or self._program.original(name) == name:
            return [event]
        if kind == "glob":
            detail = [detail[0], list(map(self._program.original, detail[1] or ()))]
        return [] if kind == "link" else [[time, kind, self._program.original(name), detail]]

    def _path_reads(self, events: list[Event]) -> Iterator[tuple[str, str]]:
        call = self._call  # A version stands for the step's own code, but not for a program's.
        is_versioned = call.function.version is not None and not self._program
        code = {} if is_versioned else unhashed_code(events, call.identity, call.code)
        if not code and all(kind in ("code", "variable") for _, kind, _, _ in events):
            return
        accesses = Accesses(events, self._paths, self._config.project.rstrip("/"), self._started)
        relative = {path for _, kind, path, _ in events if kind == "relative"}
        named = {path for _, kind, path, _ in events if kind == "read"}
        inputs = [("code", path, state) for path, state in code.items() if not accesses.is_made(path)]

        def name_of(path: str) -> str:
            is_portable = path in relative or f"{path}/".startswith(self._config.project)
            return os.path.relpath(path, self._folder) if is_portable else path

        for kind, path, state in [*inputs, *accesses.inputs()]:
            # A script that is only named, as on a command line, counts by the code that runs.
            is_code = kind != "code" and path in code and path not in named
            if is_code or self._is_declared(path) or self._paths.is_untracked(path):
                continue
            # A library may test whether any text that it is given is a path, a secret too.
            is_secret = is_credential_file(path) or (state == MISSING and secrets.occurs_in(path))
            if not (is_secret or is_skipped(self._config, path)):
                yield f"{kind}:{name_of(path)}", state or self._paths.state(kind, path)
        for path in accesses.overwritten():
            if not (self._paths.is_untracked(path) or secrets.occurs_in(path)):
                yield f"wrote:{name_of(path)}", short(stamp(path))

    def _is_declared(self, path: str) -> bool:
        files, folders = self._source_paths
        is_hashed = self._program is not None and path in self._program.files
        return is_hashed or path in files or f"{path}/".startswith(folders)

    @cached_property
    def _source_paths(self) -> tuple[set[str], tuple[str, ...]]:
        local = [source for source in self._call.sources if source.is_copied and local_path(source.url)]
        folders = [source.url for source in local if os.path.isdir(source.url)]
        is_here = [source for source in local if source.url not in folders and glob.glob(source.url)]
        files = [*(source.url for source in local), *(file for source in is_here for file in source.files)]
        folders += [*map(os.path.realpath, folders)]
        return {*files, *map(os.path.realpath, files)}, tuple(f"{folder}/" for folder in folders)

    def _variable_reads(self) -> Iterator[tuple[str, str]]:
        names = [name for _, kind, name, _ in self._events if kind == "variable"]
        given = self._program.variables if self._program else ()
        for _, _, name, seen in (event for event in self._child_events if event[1] == "variable"):
            # If a child saw another value than the step was given, the step set it.
            value = self._raw_environment.get(os.fsencode(name))
            if name not in given and seen == salted(value, self._config.salt):
                names.append(name)
        sent = self._call.forwarded
        marks = [(FORWARDED.format(name), "" if sent[name] else MISSING) for name in names if name in sent]
        return chain(self._states_of(names), marks)

    def _declared_variables(self) -> Reads:
        """Count the variables of `options(env=)` that may have been read unseen."""
        declared = list(self._config.declared)
        if not (any(event[1] == "program" for event in self._events) or _uses_a_library(len(sys.modules))):
            return dict(self._states_of(list(filter(_INTERPRETER_VARIABLE.fullmatch, declared))))
        return dict(self._states_of(declared)) | {OPTIONS: " ".join(sorted(declared))}

    def _states_of(self, names: list[str]) -> Iterator[tuple[str, str]]:
        for name in names:
            is_exempt = name in self._call.how.secrets or is_untracked(name, self._untracked)
            if not is_exempt and (state := variable_state(name, self._environment)):
                yield f"env:{name}", state

    @cached_property
    def _environment(self) -> dict[str, str]:
        # A library that the worker imported ahead of the step may have added to a declared variable.
        found = {os.fsdecode(name): os.fsdecode(value) for name, value in self._raw_environment.items()}
        return found | self._call.how.variables


@cache
def _uses_a_library(module_count: int) -> bool:
    """Whether an installed library is loaded. The answer holds until the number of modules changes."""
    names = {name for name in list(sys.modules) if "." not in name and name[0] != "_"}
    others = (sys.modules.get(name) for name in names - sys.stdlib_module_names - _OWN_LIBRARIES)
    return any("-packages/" in (getattr(module, "__dict__", {}).get("__file__") or "") for module in others)
