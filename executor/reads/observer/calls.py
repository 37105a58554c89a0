"""Reports the project's code as it starts, and the paths that it hands to libraries.

Native readers, such as pyarrow and safetensors, open files without an audit event. So each call from the
project into a library is searched for paths. A call site that keeps showing none is no longer watched, and
then runs at full speed. This needs `sys.monitoring`, which is new in Python 3.12.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import sys
from _thread import get_ident
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType

from . import files
from .events import EXECUTOR, FOLDER, LIBRARY, OWN, PROJECT, STDLIB, log, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

monitoring = sys.monitoring
_EVENTS = monitoring.events
_CALLERS, _CALLEES = 3, 4  # The tool ids that are not set aside for debuggers, coverage and profilers.
_PATIENCE = 100  # How many calls in a row may show nothing.
_SHORT = 16  # A longer collection is searched only if a path is among its first items.
# What values are: anything, paths, or the parts of an expression, where a folder may only start a path.
_ANY, _PATHS, _FILES = "any", "paths", "files"
_PATH_WORDS = ("path", "dir", "folder", "file", "source", "root", "uri", "url")  # In a parameter's name.
# These call a reader on the project's behalf.
_MAPPERS = {"map", "imap", "imap_unordered", "starmap", "submit"}

_misses: dict[tuple[int, int], int] = {}  # By call site: the id of the code, and the offset.
_watched: dict[int, CodeType] = {}  # Holding the code keeps its id from being used again.
_armed: dict[int, int] = {}  # Library functions whose arguments are awaited, and for how many more calls.
_unreturned: dict[tuple[int, int], list[tuple[str, Any]]] = {}  # Handed paths, by thread and calling code.


def start() -> None:
    _register()
    if _watched:  # An earlier step in this process has switched events off.
        _misses.clear()
        monitoring.restart_events()
    monitoring.set_events(_CALLERS, _EVENTS.PY_START)


def stop() -> None:
    monitoring.set_events(_CALLERS, 0)


@functools.lru_cache(maxsize=None)
def _register() -> None:
    for tool in (_CALLERS, _CALLEES):
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "stepwell")
    monitoring.register_callback(_CALLERS, _EVENTS.PY_START, _on_start)
    monitoring.register_callback(_CALLERS, _EVENTS.CALL, _on_call)
    monitoring.register_callback(_CALLERS, _EVENTS.LINE, _on_return)
    monitoring.register_callback(_CALLERS, _EVENTS.PY_RETURN, _on_return)
    monitoring.register_callback(_CALLEES, _EVENTS.PY_START, _on_library_start)


def _on_start(code: CodeType, offset: int) -> Any:
    if not log.is_open or (log.kind_of(code.co_filename) != PROJECT and code.co_filename != "<string>"):
        return monitoring.DISABLE
    frame = sys._getframe(1)
    if log.owner(frame) != PROJECT:
        return monitoring.DISABLE
    if id(code) not in _watched:
        _watched[id(code)] = code
        monitoring.set_local_events(_CALLERS, code, _EVENTS.CALL)
    module = _module_being_imported(frame)
    count = _misses[id(code), -1] = _misses.get((id(code), -1), 0) + 1
    if (count == 1 or not module) and not code.co_filename.startswith("<"):
        files.ran(code, module)
    # What runs for an import may run again for the step itself.
    return None if module and count < _PATIENCE else monitoring.DISABLE


def _module_being_imported(frame: FrameType | None) -> str | None:
    while frame and (owner := log.owner(frame)) != EXECUTOR:
        if frame.f_code.co_name == "<module>" and owner == PROJECT:
            name = frame.f_globals.get("__name__", "")
            is_import = getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals
            return name if is_import and name != "__main__" else None
        frame = frame.f_back
    return None


def _on_call(code: CodeType, offset: int, callee: Any, first: Any) -> Any:
    misses = _misses[id(code), offset] = _misses.get((id(code), offset), 0) + 1
    if misses > _PATIENCE or not log.is_open:
        return monitoring.DISABLE
    arguments = [first]
    while type(callee) is functools.partial:
        callee, arguments = callee.func, [*arguments, *callee.args, *callee.keywords.values()]
    frame, function = sys._getframe(1), _python_function(callee)
    owner = log.kind_of(function.__code__.co_filename) if function else _owner_of_native(callee)
    if owner in (LIBRARY, OWN):
        found = _hand(frame, arguments)
        if function:  # The event shows only the first argument. The callee's frame will have them all.
            if id(function.__code__) not in _armed:
                monitoring.set_local_events(_CALLEES, function.__code__, _EVENTS.PY_START)
            _armed[id(function.__code__)], _watched[id(function.__code__)] = _PATIENCE, function.__code__
        elif not found:
            _hand(frame, _named_in_call(frame), _FILES)
    elif callee is map or (owner == STDLIB and function and function.__name__ in _MAPPERS):
        values = list(_named_in_call(frame))
        if any(callable(value) and _owner_of_native(value) == LIBRARY for value in [first, *values]):
            _hand(frame, values, _FILES)
    return None


def _on_library_start(code: CodeType, offset: int) -> None:
    frame = sys._getframe(1)
    if log.is_open and frame.f_back and log.owner(frame.f_back) == PROJECT:
        for name, value in list(frame.f_locals.items()):
            _hand(frame.f_back, [value], _PATHS if any(word in name for word in _PATH_WORDS) else _ANY)
    if (left := _armed.pop(id(code), 0)) > 0:
        _armed[id(code)] = left - 1
    else:
        monitoring.set_local_events(_CALLEES, code, 0)


def _on_return(code: CodeType, *_: Any) -> None:
    """The call that was handed paths is over, so whatever changed at them, it wrote."""
    for path, before in _unreturned.pop((get_ident(), id(code)), ()):
        if before == FOLDER:
            log.add("returned", path)
        elif stamp(path) != before:
            log.add("replace", path, before)
    if not any(waiting == id(code) for _, waiting in list(_unreturned)):
        monitoring.set_local_events(_CALLERS, code, _EVENTS.CALL)


def _python_function(callee: Any) -> FunctionType | None:
    """Return the Python function that a call will start, if it starts one."""
    kind = type(callee)
    if kind is MethodType:
        candidates = [callee.__func__]
    elif issubclass(kind, type):
        candidates = [callee.__init__, callee.__new__]
    else:
        candidates = [callee, kind.__call__]
    return next((each for each in candidates if type(each) is FunctionType), None)


def _owner_of_native(callee: Any) -> int:
    try:
        holder = getattr(callee, "__objclass__", None) or getattr(callee, "__self__", callee)
        holder = holder if holder is callee or isinstance(holder, (type, ModuleType)) else type(holder)
        name = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
        if name == "builtins" and not isinstance(holder, ModuleType):  # Rust extensions claim this module.
            return STDLIB if getattr(builtins, holder.__name__, None) is holder is not type(None) else LIBRARY
        if name.partition(".")[0] in sys.stdlib_module_names:
            return STDLIB
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return PROJECT if name == "__main__" else log.kind_of(file) if file.endswith(".py") else LIBRARY
    except Exception:  # A proxy may raise anything when asked for an attribute.
        return LIBRARY


def _named_in_call(frame: FrameType) -> Iterator[Any]:
    """Yield the constants, variables and plain attributes that the running call's expression mentions."""
    scope, value = frame.f_locals, None
    for operation, argument in _instructions_of_call(frame.f_code, frame.f_lasti):
        if operation == "LOAD_CONST":
            value = argument
        elif operation == "LOAD_ATTR":
            holder, value = value, None
            with contextlib.suppress(Exception):
                value = object.__getattribute__(holder, "__dict__").get(argument)
        else:
            value = scope.get(argument, frame.f_globals.get(argument))
        yield value


@functools.lru_cache(maxsize=1024)
def _instructions_of_call(code: CodeType, offset: int) -> list[tuple[str, Any]]:
    line, end_line, column, end_column = list(code.co_positions())[offset // 2]
    start, end = (line or 0, column or 0), (end_line or 0, end_column or 0)
    return [(operation, argument) for at, operation, argument in _loads(code) if start <= at < end]


@functools.lru_cache(maxsize=64)
def _loads(code: CodeType) -> list[tuple[tuple[int, int], str, Any]]:
    import dis

    return [
        ((each.positions.lineno or 0, each.positions.col_offset or 0), each.opname, argument)
        for each in dis.get_instructions(code)
        if each.opname.startswith("LOAD_") and each.positions
        # From Python 3.13, one instruction may load two variables.
        for argument in (each.argval if each.opname.count("LOAD_") == 2 else [each.argval])
    ]


def _hand(frame: FrameType, values: Iterable[Any], how: str = _ANY) -> bool:
    """Report the paths among a call's arguments, and say whether there were any."""
    found = [_hand_path(frame, text, how) for value in list(values) for text in _texts_in(value, depth=3)]
    if any(found):
        _misses[id(frame.f_code), frame.f_lasti] = 0
    return any(found)


def _texts_in(value: Any, depth: int) -> list[str]:
    kind = type(value)
    if kind.__name__ == "PosixPath":
        return [os.path.join(".", value)]
    if issubclass(kind, str):
        return [str.__str__(value)] if len(value) < 1024 and "\n" not in value else []
    if not (depth and kind in (list, tuple, set, dict)):
        return []
    items = value.values() if kind is dict else value
    try:
        texts = [text for item in islice(items, _SHORT) for text in _texts_in(item, depth - 1)]
        if len(items) > _SHORT and any(map(stamp, texts)):
            return [text for item in items for text in _texts_in(item, depth - 1)]
    except RuntimeError:  # Another thread is changing it.
        return []
    return texts


def _hand_path(frame: FrameType, text: str, how: str) -> bool:
    if not (path := log.path(text)):
        return text.startswith("/")
    if ("handed", path) in log.seen:
        return True
    if (before := stamp(path)) is None:
        if not files.is_glob(text):
            return False
        matches = files.glob_matches(path)
        if ("glob", path) not in log.seen:
            log.add("glob", path, [LIBRARY, matches])
        return _hand(frame, matches, how)
    # "data" may be a folder, but is as often a column or a mesh's axis.
    kind = "mentioned" if before == FOLDER and how == _ANY and "/" not in text else "handed"
    if (before == FOLDER and how == _FILES) or (kind, path) in log.seen:
        return False
    log.add(kind, path, [PROJECT, before])
    _unreturned.setdefault((get_ident(), id(frame.f_code)), []).append((path, before))
    monitoring.set_local_events(_CALLERS, frame.f_code, _EVENTS.CALL | _EVENTS.LINE | _EVENTS.PY_RETURN)
    return kind == "handed"
