"""The user's project inside a worker: the code that was hashed, in the state that was hashed."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import linecache
import marshal
import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import cloudpickle

from executor.errors import UsageError
from executor.identity import live
from executor.identity.outlines import fingerprint
from executor.worker.bundle import Bundle, Replay, SourceFile
from stepwell_common import secrets


class Project(importlib.abc.MetaPathFinder):
    """Serves a bundle's modules from memory, so that later edits and old bytecode are never seen."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._is_set_up = False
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
        os.chdir(self.bundle.folder)
        for replay in self.bundle.replays:
            _replay(replay)
        self._match_constants()
        for name in imports:
            with contextlib.suppress(ModuleNotFoundError):  # It may be an attribute of a module.
                importlib.import_module(name)
        self._is_set_up = True

    def begin_attempt(self) -> None:
        if not self._is_set_up:
            self.set_up()
        for replay in self.bundle.replays:
            if replay.sets_seed:
                _replay(replay)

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
    Project(bundle).set_up()
    vars(sys.modules["__main__"]).update(pickle.loads(script))


def _replay(replay: Replay) -> None:
    namespace = (
        vars(importlib.import_module(replay.module)) if replay.module else pickle.loads(replay.globals)
    )
    if replay.code:
        exec(marshal.loads(replay.code), namespace)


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
