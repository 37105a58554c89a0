"""A snapshot of the user's project. Each file is read once, then hashed and run from memory.

The project is all Python code that is neither the standard library, an installed library nor Stepwell.
"""

import builtins
import functools
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from executor.errors import UsageError
from executor.identity.modules import Module

OWN_PACKAGES = [
    Path(__file__).resolve().parents[2] / name
    for name in ("executor", "posttrain", "analysis", "stepwell", "stepwell_common", "stepwell_hooks")
]
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_EXCLUDED_FOLDERS = (
    *(f"{package}/" for package in OWN_PACKAGES),
    *(f"{os.path.realpath(sysconfig.get_path(kind))}/" for kind in ("stdlib", "platstdlib")),
)


@functools.cache
def in_project(path: str) -> bool:
    if path.startswith("<frozen ") or not _LIBRARY_FOLDERS.isdisjoint(path.split("/")):
        return False
    return not f"{os.path.realpath(path)}/".startswith(_EXCLUDED_FOLDERS)


def _read_running_script() -> tuple[str, bytes | None] | None:
    """Return the script's path, and its source if that still matches what Python is running."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
    ):
        frame = frame.f_back
    path = frame.f_globals.get("__file__") if frame else None
    if not (frame and path and os.path.isfile(path) and in_project(path)):
        return None
    source = Path(path).read_bytes()
    try:
        return path, source if compile(source, path, "exec", dont_inherit=True) == frame.f_code else None
    except (SyntaxError, ValueError):
        return path, None


# Read now, because Python keeps no copy, and the script may be edited long before it calls `run`.
_SCRIPT = _read_running_script()


class Snapshot:
    def __init__(self) -> None:
        importlib.invalidate_caches()
        self._by_name: dict[str, Module | None] = {}
        self._by_namespace: dict[int, Module] = {}
        self._imported: dict[Module, list[Module]] = {}

    def find(self, name: str) -> Module | None:
        """Find a project module by name, without importing it. None for a library or an unknown name."""
        if name not in self._by_name:
            spec = self._spec(name)
            self._by_name[name] = _read(name, spec) if spec else None
        return self._by_name[name]

    def module_of(self, namespace: dict[str, Any]) -> Module | None:
        """Find the project module whose globals are `namespace`."""
        name, path = namespace.get("__name__") or "", namespace.get("__file__")
        if name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is namespace:
            return self.find(name)
        if path and not in_project(path):
            return None
        if id(namespace) not in self._by_namespace:
            self._by_namespace[id(namespace)] = _read_script(name, path, namespace)
        return self._by_namespace[id(namespace)]

    def loaded(self) -> list[Module]:
        """The project's modules that this process has imported."""
        script = sys.modules["__main__"]  # multiprocessing gives it a second name.
        others = {name: module for name, module in sys.modules.copy().items() if module is not script}
        paths = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in others.items()}
        names = [name for name, path in paths.items() if isinstance(path, str) and in_project(path)]
        return list(filter(None, map(self.find, names)))

    def script(self) -> list[Module]:
        """The running script, if it is part of the project."""
        namespace = vars(sys.modules["__main__"])
        return list(filter(None, [self.module_of(namespace)])) if namespace.get("__file__") else []

    def modules(self) -> list[Module]:
        """Every module seen so far, and their transitive imports."""
        return self.with_imports([*filter(None, self._by_name.values()), *self._by_namespace.values()])

    def imported_names(self) -> set[str]:
        """Every name that the modules seen so far can import, libraries included."""
        return {name for module in self.modules() for name in _imported_by(module)}

    def with_imports(self, modules: Iterable[Module]) -> list[Module]:
        found = list(dict.fromkeys(modules))
        seen = set(found)
        for module in found:
            unseen = [other for other in self._imports_of(module) if other not in seen]
            seen.update(unseen)
            found.extend(unseen)
        return found

    def under(self, folders: Iterable[str], prefix: str) -> Iterator[Module]:
        """Every module and package in `folders`."""
        for path in sorted(path for folder in folders for path in Path(folder).glob("*")):
            name = inspect.getmodulename(path) or (path.name if any(path.glob("*.py")) else "")
            if name.isidentifier() and name[:2] != "__" and (module := self.find(prefix + name)):
                yield module

    def _imports_of(self, module: Module) -> list[Module]:
        if module not in self._imported:
            names = [module.package, *_imported_by(module)]
            self._imported[module] = list(dict.fromkeys(filter(None, map(self.find, names))))
        return self._imported[module]

    def _spec(self, name: str) -> ModuleSpec | None:
        if name in ("", "__main__"):
            return None
        if loaded := sys.modules.get(name):
            spec, path = vars(loaded).get("__spec__"), vars(loaded).get("__file__")
            return spec or (ModuleSpec(name, None, origin=path) if path else None)
        if "." not in name:
            return importlib.util.find_spec(name)
        # `importlib.util.find_spec` would import the parent.
        parent = self.find(name.rpartition(".")[0])
        finders = filter(None, map(pkgutil.get_importer, parent.folders if parent else []))
        return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


def _imported_by(module: Module) -> list[str]:
    try:
        return list(module.imported_names())
    except UsageError:  # A syntax error matters only to a step that uses the file.
        return []


def _read(name: str, spec: ModuleSpec) -> Module | None:
    folders = [folder for folder in spec.submodule_search_locations or () if in_project(folder)]
    namespace = getattr(sys.modules.get(name), "__dict__", None)
    if spec.origin and os.path.isabs(spec.origin) and os.path.isfile(spec.origin):
        if not in_project(spec.origin):
            return None
        return Module(name, spec.origin, Path(spec.origin).read_bytes(), folders, namespace)
    return Module(name, folders=folders, namespace=namespace) if folders and not spec.origin else None


def _read_script(name: str, path: str | None, namespace: dict[str, Any]) -> Module:
    if not (path and os.path.isfile(path)):
        return Module(name, namespace=namespace, importable=False)
    source = _SCRIPT[1] if _SCRIPT and _SCRIPT[0] == path else Path(path).read_bytes()
    if source is None:
        raise UsageError(f"{path} was edited while it was starting. Run it again.")
    return Module(name, path, source, namespace=namespace, importable=False)


def restart_if_stale() -> None:
    """Re-exec this program if it loaded stale bytecode, as happens after a quick edit of the same size."""
    if hasattr(builtins, "__IPYTHON__"):  # Under `%run`, an exec would kill the user's kernel.
        return
    stale = [bytecode for module in Snapshot().loaded() if (bytecode := module.stale_bytecode)]
    if stale and not os.environ.pop("_STEPWELL_RESTARTED", None):
        for bytecode in stale:
            bytecode.unlink(missing_ok=True)
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"_STEPWELL_RESTARTED": "1"}
        )
