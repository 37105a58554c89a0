"""The user's project inside a worker: the code that was hashed, in the state that was hashed."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import linecache
import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import cloudpickle

from executor.errors import UsageError
from executor.identity import live
from executor.identity.outlines import fingerprint
from executor.worker import replay
from executor.worker.bundle import Bundle, SourceFile
from stepwell_common import secrets


class Project(importlib.abc.MetaPathFinder):
    """Serves a bundle's modules from memory, so that later edits and old bytecode are never seen."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._is_set_up = False
        self._resets: list[Callable[[], object]] = []
        self._skipped: list[str] = []
        sys.path[:] = bundle.search_path
        sys.meta_path.insert(0, self)
        for file in [*bundle.modules.values(), *bundle.scripts]:
            lines = file.source.decode(errors="replace").splitlines(keepends=True)
            linecache.cache[file.path] = (len(file.source), None, lines, file.path)
        self._extend_to_spawned_children()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if (file := self.bundle.modules.get(name)) is None:
            return None
        return importlib.util.spec_from_file_location(
            name,
            file.path,
            loader=_Loader(file),
            submodule_search_locations=file.folders or None,
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around each attempt, so that the next finds the process as this one did."""
        # The raw bytes, since decoding them takes 100 times as long.
        environment = os.environ._data.copy()  # type: ignore[attr-defined]
        os.chdir(self.bundle.folder)
        try:
            yield
        finally:
            if os.environ._data != environment:  # type: ignore[attr-defined]
                secrets.remember_environment()  # The step's error may quote one that it loaded.
                os.environ.clear()
                os.environb.update(environment)

    def set_up(self, imports: Sequence[str] = ()) -> None:
        """Do what the driver's process had done to the code by the time it was hashed."""
        environment, self._skipped = dict(os.environ), []
        os.chdir(self.bundle.folder)
        for each in self.bundle.replays:
            self._replay(each)
            # The launcher's final values were there from the start, and `+=` must not add twice.
            os.environ.update(environment.items() - os.environ.items())
            os.chdir(self.bundle.folder)
        self._match_constants()
        for name in imports:
            with contextlib.suppress(ModuleNotFoundError):  # It may be an attribute of a module.
                importlib.import_module(name)
        self._resets, self._is_set_up = replay.generator_resets(self.bundle.seeded), True

    def begin_attempt(self) -> None:
        if not self._is_set_up:
            self.set_up()
        for reset in self._resets:
            reset()
        for note in self._skipped:
            print(note, file=sys.stderr)

    def _replay(self, each: replay.Replay) -> None:
        try:
            replay.run(each, self.bundle.folder)
        except replay.OutsideAction as action:
            if each.is_required:
                raise UsageError(
                    f"{each.name} configures something that a step uses, but workers cannot repeat it: "
                    f"{action}. Do that in a statement of its own, or move both into the step."
                ) from None
            self._skipped.append(f"{each.name} is not repeated in this worker: {action}.")
        except (Exception, SystemExit) as error:
            # A library that this machine lacks cannot affect a step.
            if each.is_required and not (each.code and isinstance(error, ModuleNotFoundError)):
                raise
            if each.code:
                self._skipped.append(f"{each.name} could not be repeated in this worker: {error!r}.")

    def _match_constants(self) -> None:
        for constant in self.bundle.constants:
            module = importlib.import_module(constant.module)
            found = fingerprint(live.look_up(vars(module), constant.name), constant.origin, module.__file__)
            if found == constant.fingerprint and hasattr(module, constant.name.partition(".")[0]):
                continue
            if constant.pickled is None:
                raise UsageError(
                    f"{constant.module}.{constant.name} was changed after its import, and its new value "
                    "cannot be sent to a worker. Pass what the step needs as an argument."
                )
            live.assign(module, constant.name, pickle.loads(constant.pickled))

    def _extend_to_spawned_children(self) -> None:
        """A child that multiprocessing spawns would otherwise import the files as they are by then."""
        prepare = multiprocessing.spawn.get_preparation_data

        def preparation(name: str) -> dict[str, Any]:
            data = {key: value for key, value in prepare(name).items() if not key.startswith("init_main")}
            script = {key: value for key, value in vars(sys.modules["__main__"]).items() if key[:2] != "__"}
            return data | {"stepwell": _Inheritance(self.bundle, script)}

        multiprocessing.spawn.get_preparation_data = preparation


class _Inheritance:
    """Unpickling this, which is the first thing that a spawned child does, gives it the project."""

    def __init__(self, bundle: Bundle, script: dict[str, Any]) -> None:
        self._bundle, self._script = bundle, script

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._bundle, cloudpickle.dumps(self._script))


def _inherit(bundle: Bundle, script: bytes) -> None:
    # As in the worker, what the top level does is hashed, and is no read of the step's.
    if observer := sys.modules.get("_stepwell_observer"):
        observer.stop()
    Project(bundle).set_up()
    if observer:
        observer.start(observer.log.config)
    vars(sys.modules["__main__"]).update(pickle.loads(script))


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, file: SourceFile) -> None:
        self._file = file

    def get_filename(self, fullname: str) -> str:
        return self._file.path

    def is_package(self, fullname: str) -> bool:
        return bool(self._file.folders)

    def get_data(self, path: str) -> bytes:
        if path == self._file.path:
            return self._file.source
        with open(path, "rb") as file:
            return file.read()
