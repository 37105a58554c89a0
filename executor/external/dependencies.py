"""Finding the project files that a program depends on, by static analysis.

What is found here is hashed, and runs from a copy. Whatever else the program reads is recorded as it runs.
Finding more or less than this changes the hashes of finished commands.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from executor.errors import UsageError
from executor.external import released
from executor.identity import syntax
from executor.identity.modules import Module
from executor.identity.snapshot import in_project
from executor.reads.states import without_docstrings
from executor.store.digests import digest

MAX_BYTES = 64 * 2**20
SCRIPT_SUFFIXES = (".py", ".sh", ".bash")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
KNOWN_SUFFIXES = (*SCRIPT_SUFFIXES, *_CONFIG_SUFFIXES, ".json")
_MAX_CONFIG_BYTES = 2**17  # A larger JSON file is data, so file names in it are not followed.
_DYNAMIC_IMPORTS = [("import_module",), ("__import__",)]
_MODULE_SUFFIXES = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
_NOT_CODE_MARKERS = ("stepwell-store.json", "pyvenv.cfg", "latest-run")  # A store, a venv, W&B's logs.


@dataclass(frozen=True)
class File:
    content: bytes
    mode: int


@dataclass
class Dependencies:
    files: dict[str, File] = field(default_factory=dict)  # By absolute path.
    digests: set[tuple[str, str]] = field(default_factory=set)  # (label, digest). Labels are hashed too.
    in_place: set[str] = field(default_factory=set)  # Files that may be read in place, not from the overlay.
    import_roots: list[str] = field(default_factory=list)  # Folders whose copies must go on PYTHONPATH.


class DependencyFinder:
    def __init__(self, folder: str, python_path: str) -> None:
        self._folder, self._found, self._bytes = folder, Dependencies(), 0
        given = (os.path.join(folder, entry) for entry in python_path.split(os.pathsep) if entry)
        self._found.import_roots = [root for root in map(os.path.normpath, given) if in_project(root)]
        # Each folder that imports are looked for in, and whether a file found there runs in place.
        self._roots = {folder: True, f"{folder}/src": True} | dict.fromkeys(self._found.import_roots, False)
        self._names: dict[str, bool] = {}
        self._seen: set[tuple[str, str, bool]] = set()
        self._unscanned: deque[tuple[Module, bool]] = deque()

    def add_file(self, path: str, label: str, in_place: bool, module: str = "__main__") -> None:
        if (path, label, in_place) in self._seen:
            return
        self._seen.add((path, label, in_place))
        content = self._read(path)
        self._found.in_place |= {path} if in_place else set()
        first_line = content.partition(b"\n")[0] if content.startswith(b"#!") else b""
        content_hash = hashlib.sha256(content).hexdigest()
        if path.endswith(".py") or b"python" in first_line:
            is_package = os.path.basename(path) == "__init__.py"
            parsed = Module(module, path, content, [os.path.dirname(path)] if is_package else [])
            with contextlib.suppress(UsageError, ValueError):  # It may be meant for another Python.
                content_hash = digest(
                    [first_line.hex(), syntax.dump(without_docstrings(parsed.tree, content))]
                )
                self._unscanned.append((parsed, in_place))
            if module == "__main__":
                self._add_root(os.path.dirname(path), in_place)
        elif path.endswith(SCRIPT_SUFFIXES) or first_line:
            self.add_mentions(content.decode(errors="replace"), os.path.dirname(path))
        elif path.lower().endswith(KNOWN_SUFFIXES) and len(content) < _MAX_CONFIG_BYTES:
            self._add_includes(content.decode(errors="replace"), os.path.dirname(path))
        self._found.digests.add((label, content_hash))

    def add_module(self, name: str, in_place: bool) -> None:
        """Add a module that is run with `python -m`."""
        self._add_root(self._folder, in_place)
        if not in_place and self._folder not in self._found.import_roots:
            self._found.import_roots.insert(0, self._folder)
        self._add_import(f"{name}.__main__", in_place)

    def add_console_script(self, word: str) -> None:
        if module := _console_scripts().get(word):
            self._add_import(module, in_place=False)

    def add_mentions(self, text: str, folder: str) -> None:
        """Add the files and modules that a shell script or inline program names, except after `>`."""
        for redirect, word in re.findall(r"(>\s*[\"']?)?([\w./+-]+)", text):
            if word.lower().endswith(KNOWN_SUFFIXES) and not redirect:
                self._add_if_it_exists(word, folder)
        for name in re.findall(r"(?:-m|--module|import|from)\s+(\w+(?:\.\w+)*)", text):
            self.add_module(name, in_place=True)

    def add_folder(self, path: str, label: str, suffix: str | tuple[str, ...] = "") -> None:
        if os.path.isfile(path):
            self.add_file(path, label, in_place=True)
        elif not os.path.isdir(path):
            raise UsageError(f"{path} was declared as code, but does not exist. Check the path.")
        for file in _files_below(path):
            relative = os.path.relpath(file, path)
            if file.endswith(suffix):
                module = ".".join([Path(path).name, *Path(relative).with_suffix("").parts])
                self.add_file(file, f"{label}/{relative}", True, module.removesuffix(".__init__"))

    def finish(self) -> Dependencies:
        """Follow imports until nothing is new. A root that is found late applies to earlier imports too."""
        tried: set[tuple[str, str, bool]] = set()
        while True:
            while self._unscanned:
                self._scan_module(*self._unscanned.popleft())
            pairs = {
                (root, name, root_in_place or name_in_place)
                for root, root_in_place in self._roots.items()
                for name, name_in_place in self._names.items()
            }
            if not pairs - tried:
                return self._found
            for root, name, in_place in sorted(pairs - tried):
                stem = name.replace(".", "/")
                for relative in (f"{stem}/__init__.py", *(stem + suffix for suffix in _MODULE_SUFFIXES)):
                    if os.path.isfile(path := os.path.join(root, relative)):
                        self.add_file(path, relative, in_place, name)
            tried |= pairs

    def _scan_module(self, module: Module, in_place: bool) -> None:
        folder = os.path.dirname(module.path or "")
        for name in module.imported_names():
            self._add_import(name, in_place)
        edits_sys_path = b"sys.path" in module.source
        for root in Path(folder, "_").parents if edits_sys_path else ():
            if root.is_relative_to(self._folder) or root == Path(folder).parent:
                self._roots.setdefault(str(root), True)
        for node in ast.walk(module.tree):
            match node:
                case ast.Constant(str(text)) if _is_code_path("", text):
                    self._add_if_it_exists(text, folder)
                case ast.Constant(str(text)) if edits_sys_path and re.fullmatch(r"[\w./-]+", text):
                    for base in (folder, os.path.dirname(folder), self._folder):
                        if os.path.isdir(root_path := os.path.normpath(os.path.join(base, text))):
                            self._add_root(root_path, in_place=True)
                case ast.keyword("config_path", ast.Constant(str(text))):  # Hydra's folder of configs.
                    if os.path.isdir(configs := os.path.normpath(os.path.join(folder, text))):
                        self.add_folder(configs, "hydra", ".yaml")
                case ast.Call(args=[first, *_]) if syntax.callee(node)[-1:] in _DYNAMIC_IMPORTS:
                    if isinstance(first, ast.Constant) and not str(first.value).startswith("."):
                        self._add_import(str(first.value), in_place)
                    else:
                        self.add_folder(folder, "any module", ".py")
                case ast.Import() | ast.ImportFrom() if "wandb" in ast.unparse(node):
                    self._add_if_it_exists("config-defaults.yaml", self._folder)

    def _add_includes(self, config: str, folder: str) -> None:
        """Add the files that a config includes, as in `_base_: common.yaml` or `deepspeed: zero3.json`."""
        for line in config.splitlines():
            words = re.findall(r"[\w./+-]+", line.partition("#")[0])
            for key, word in pairwise(["", *words]):
                if _is_code_path(key, word) and not released.is_output(key):
                    self._add_if_it_exists(word, folder)

    def _add_import(self, name: str, in_place: bool) -> None:
        parts = name.split(".")
        if parts[0] not in self._names and (root := _installed_root(parts[0])):
            self._add_root(root, in_place=False)
            self._found.import_roots += [root] * (root not in self._found.import_roots)
        for prefix in filter(None, (".".join(parts[: end + 1]) for end in range(len(parts)))):
            self._names[prefix] = self._names.get(prefix, False) or in_place

    def _add_root(self, root: str, in_place: bool) -> None:
        if in_project(root):
            self._roots[root] = self._roots.get(root, True) and in_place

    def _add_if_it_exists(self, mention: str, folder: str) -> None:
        # A leading slash may be what is left of "$(dirname "$0")/train.py".
        for base, relative in ((self._folder, mention), (folder, mention.lstrip("/"))):
            path = os.path.normpath(os.path.join(base, relative))
            is_known_module = path.endswith(".py") and path in self._found.files
            if os.path.isfile(path) and in_project(path) and not is_known_module:
                self.add_file(path, f"mentioned {os.path.basename(path)}", in_place=True)

    def _read(self, path: str) -> bytes:
        if path not in self._found.files:
            self._bytes += (stat := os.stat(path)).st_size
            if self._bytes > MAX_BYTES:
                raise UsageError(
                    f"With {path}, the code of a command is over the limit of {MAX_BYTES // 2**20} MiB. "
                    "Declare narrower folders, and pass data as a Source."
                )
            self._found.files[path] = File(Path(path).read_bytes(), stat.st_mode & 0o777)
        return self._found.files[path].content


def _is_code_path(key: str, path: str) -> bool:
    """Whether `path` is a script or a config. JSON is often a result, so it must be named as a config."""
    is_json_config = path.endswith(".json") and released.is_config(key, path)
    return is_json_config or path.endswith((*_CONFIG_SUFFIXES, *SCRIPT_SUFFIXES))


def _installed_root(name: str) -> str | None:
    """Return the import root of a project package that is installed, as by `pip install -e`."""
    if not name or name in sys.stdlib_module_names or name == "__main__":
        return None
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if not (spec and spec.has_location and spec.origin and in_project(spec.origin)):
        return None
    root = str(Path(spec.origin).absolute().parents[1 if spec.submodule_search_locations else 0])
    # The experiment's own folder is on our path, and will not be on the program's.
    return None if root == os.path.abspath(sys.path[0]) and root not in sys.path[1:] else root


@functools.cache
def _console_scripts() -> dict[str, str]:
    return {entry.name: entry.module for entry in importlib.metadata.entry_points(group="console_scripts")}


def _files_below(top: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__pycache__"))
            and not any(os.path.lexists(os.path.join(folder, name, mark)) for mark in _NOT_CODE_MARKERS)
        )
        paths = (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)
