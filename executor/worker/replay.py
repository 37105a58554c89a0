"""Repeating, in a worker, what the script's top level did to its process."""

import contextlib
import functools
import importlib
import inspect
import marshal
import os
import pickle
import random
import sys
import tempfile
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

_WRITES = os.O_WRONLY | os.O_RDWR
_FILE_EVENTS = {"open", "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"}
_OTHER_EVENTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "socket.connect"}
_guarded: list[str] = []  # While a statement is repeated, the project's folder.
_namespaces: list[dict[str, Any]] = []  # These keep alive the classes that statements defined.


@dataclass(frozen=True)
class Replay:
    """A module to import or, with `code`, a statement to run in pickled globals."""

    name: str  # The module's, or the statement's place.
    is_required: bool  # If not, steps can run without it.
    code: bytes = b""
    globals: bytes = b""
    functions: tuple[tuple[str, str, bytes], ...] = ()  # The module, name and sliced code of what it calls.


class OutsideAction(BaseException):
    """Stops a statement that would repeat a write. Not an Exception, which the statement might catch."""


def run(replay: Replay, folder: str) -> None:
    if not replay.code:
        importlib.import_module(replay.name)
        return
    _namespaces.append(pickle.loads(replay.globals))
    with contextlib.ExitStack() as stack:
        for module, name, code in replay.functions:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = marshal.loads(code)
        stack.enter_context(_without_outside_actions(folder))
        exec(marshal.loads(replay.code), _namespaces[-1])


@contextlib.contextmanager
def _without_outside_actions(folder: str) -> Iterator[None]:
    """Slicing removes the writes that the source shows. This stops those inside a library's function."""
    _install_hook()
    _guarded.append(f"{folder}/")
    try:
        yield
    finally:
        _guarded.clear()


@functools.cache
def _install_hook() -> None:
    caches = (f"{tempfile.gettempdir()}/", os.path.expanduser("~/."), "/dev/")

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if not _guarded or not (event in _OTHER_EVENTS or event in _FILE_EVENTS):
            return
        if event in _FILE_EVENTS:
            if isinstance(arguments[0], int) or (event == "open" and not arguments[2] & _WRITES):
                return
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.startswith(caches) and not path.startswith(_guarded[0]):
                return
        if not _is_importing():
            raise OutsideAction(f"it acts outside the process ({event})")

    sys.addaudithook(check)


def _is_importing() -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def generator_resets(seeded: Collection[str]) -> list[Callable[[], object]]:
    """Calls that put the global random generators as a new process would have them after the top level.

    A fork reseeds `random`, and leaves NumPy's and PyTorch's alone. Each is wrong half of the time.
    """
    resets: list[Callable[[], object]] = []
    if "random" in seeded:
        resets.append(functools.partial(random.setstate, random.getstate()))
    if numpy := sys.modules.get("numpy.random"):
        resets.append(
            functools.partial(numpy.set_state, numpy.get_state()) if "numpy" in seeded else numpy.seed
        )
    if (torch := sys.modules.get("torch")) and hasattr(torch, "default_generator"):
        if "torch" in seeded:
            resets.append(functools.partial(torch.manual_seed, torch.initial_seed()))  # Devices too.
            resets.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        else:
            resets.append(torch.default_generator.seed)
    return resets
