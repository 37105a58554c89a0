"""Imports the Python experiment that a matrix file names, and builds configs and steps from it."""

import contextlib
import importlib
import importlib.util
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from executor import UsageError
from executor.api.config import OverrideError, in_project, override, steps_in
from executor.cli.script import default_config
from stepwell.sweep.spec import Point
from stepwell_common.raw_yaml import is_null
from stepwell_common.text import suggest
from stepwell_common.yaml_file import Entry


@dataclass(frozen=True)
class PythonExperiment:
    where: Entry
    function: Callable[[Any], Any]
    start: Any
    base: Point
    overrides: Mapping[str, Any]

    def configure(self, point: Point) -> Any:
        # `adapter.rank=8` on the command line must not give an adapter to the member that has none.
        absent = tuple(f"{key}." for key, entry in point.items() if is_null(entry.raw))
        overrides = {key: raw for key, raw in self.overrides.items() if not key.startswith(absent)}
        try:
            return override(self.start, _raw(self.base), _raw(point), overrides)
        except OverrideError as error:
            raise self._locate_error(str(error), error.key, point) from None

    def build(self, config: Any, point: Point) -> Any:
        try:
            steps_in(built := self.function(config))
            return built
        except UsageError as error:
            raise self._locate_error(str(error), "", point) from None
        except Exception as error:
            raise self._locate_error(f"building a member failed:\n{_traceback(error)}", "", point) from None

    def _locate_error(self, problem: str, key: str, point: Point) -> Exception:
        """Point an error at the last setting of `key`, or else of a key that the message names."""
        layers: list[Mapping[str, Entry | None]] = [dict.fromkeys(self.overrides), point, self.base]
        settings = [(name, entry) for layer in layers for name, entry in layer.items()]
        words = set(re.findall(r"\w+", problem.splitlines()[-1]))
        tests: list[Callable[[str], bool]] = [
            lambda name: name == key,
            lambda name: key.startswith(f"{name}."),
            lambda name: name.rpartition(".")[2] in words,
            lambda name: name.startswith(f"{key}."),
        ]
        for name, entry in (setting for test in tests for setting in settings if test(setting[0])):
            if entry is None:
                return UsageError(f"on the command line: {problem}")
            for part in key.removeprefix(name).split(".")[1:]:
                entry = entry.fields().get(part, entry) if entry.is_mapping else entry
            return entry.error(problem)
        member = ", ".join(f"{name}={entry.raw}" for name, entry in point.items())
        return self.where.error(f"for {member}: {problem}" if member else problem)


def _raw(point: Point) -> dict[str, Any]:
    return {key: entry.raw for key, entry in point.items()}


def load_experiment(entry: Entry, base: Point, overrides: Mapping[str, Any]) -> PythonExperiment:
    """Load `path/to/file.py:function` or `installed.module:function`. The default function is `build`."""
    location, _, name = (part.strip() for part in entry.text().replace("\\", "/").partition(":"))
    is_file = location.endswith(".py") or "/" in location
    path = (entry.file.parent / Path(location).expanduser()).resolve()
    if is_file and not path.is_file():
        raise entry.error(f"the experiment {path} does not exist. Its path is relative to this file.")
    _put_on_path(path.parent)
    try:
        module = _import_file(path) if is_file else importlib.import_module(location)
    except SystemExit:
        raise entry.error(
            f'{location} runs when imported. Put main() under if __name__ == "__main__".'
        ) from None
    except Exception as error:
        raise entry.error(f"importing the experiment {location} failed:\n{_traceback(error)}") from None
    function = getattr(module, name or "build", None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise entry.error(
            f"{location} has no function {name or 'build'!r}. {suggest(name or 'build', known)}"
        )
    try:
        return PythonExperiment(entry, function, default_config(function), base, overrides)
    except UsageError as error:
        raise entry.error(str(error)) from None


@contextlib.contextmanager
def project_imports(keep_path: bool = False) -> Iterator[Callable[[], None]]:
    """Let a project's own `analysis` module shadow ours, until the end or a call of what this yields.

    With `keep_path`, the experiment's folder stays importable, since its steps may be used again.
    """
    path, ours = list(sys.path), _analysis_modules()

    def restore() -> None:
        sys.path[:] = path + [folder for folder in sys.path if keep_path and folder not in path]
        if sys.modules.get("analysis") is not ours["analysis"]:
            _forget_analysis()
            sys.modules.update(ours)

    try:
        yield restore
    finally:
        restore()


def _put_on_path(folder: Path) -> None:
    """Put a folder first on `sys.path`, as for a script, and unload our `analysis` if it has one."""
    sys.path.insert(0, str(folder))
    first = PathFinder.find_spec("analysis")
    if first and first.origin and in_project(first.origin):
        _forget_analysis()


def _analysis_modules() -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "analysis"}


def _forget_analysis() -> None:
    for name in _analysis_modules():
        del sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    """Import a file, under its own name if that is free, so that its neighbours get the same module."""
    stem = path.stem.replace(".", "_")
    # An earlier sweep's module must stay, since this one may build on its steps.
    names = itertools.chain([stem], (f"_experiment{n or ''}_{stem}" for n in itertools.count()))
    name = next(name for name in names if name not in sys.modules and name not in sys.stdlib_module_names)
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _traceback(error: Exception) -> str:
    """Format a traceback, starting at the user's first frame."""
    if isinstance(error, UsageError):
        return str(error)
    frames = error.__traceback__
    while frames and not in_project(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
