"""The current state of each kind of thing that a step can read, as a short digest.

file:PATH     its content                        list:PATH     the names in a folder
code:PATH     its syntax                         glob:PATTERN  the names that match
exists:PATH   whether it is a file or a folder   tree:PATH     the names and content of all files below
size:PATH     the same, and a file's size        link:PATH     where a symlink points
env:NAME      its value; or `env:PREFIX_*`       suffix:PIN    the suffix of the source with this content
options:env   the names in `options(env=)`, when something unobserved may have read any variable
wrote:PATH    the timestamps of a file that the step left outside the store. It is never checked.
passed:PATH   the content of a file that was read as an input's step wrote it. That input stands for it.
"""

import ast
import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from executor.declare.source_files import file_digest, list_files
from executor.declare.sources import Source
from executor.identity import syntax
from executor.reads.observer.events import FOLDER, stamp
from executor.store.cache import cache_folder
from executor.store.digests import digest
from stepwell_common import secrets
from stepwell_common.variables import AMBIGUOUS, is_placement_variable, is_secret_variable

MISSING = "missing"
UNSTABLE = "unstable"  # It changed while the step ran, so no later state matches.
OPTIONS = "options:env"
# Marks a variable that a remote step had from its launcher, or as MISSING one that only its node had set.
FORWARDED = "options:forwarded {}"

_NOISE = {"__pycache__", ".DS_Store"}
# A folder that holds one of these is a store, an environment, W&B's logs or a library's cache.
_NOT_DATA_MARKERS = (
    "stepwell-store.json",
    "pyvenv.cfg",
    "conda-meta",
    "latest-run",
    "CACHEDIR.TAG",
    ".locks",
)
_KEY_FILE = re.compile(r"(\.pem|netrc)$")
# These may hold secrets and settings side by side, or no secret at all, as `answers.key` does.
_MIXED_FILE = re.compile(r"(\.key|credentials(\.json)?|secrets?\.(toml|ya?ml|json))$")
_SETTING = re.compile(r"""([\w.-]+)["']?[ \t]*[=:][ \t]*("[^"]*"|'[^']*'|[^\s,{\[]+)""")
_RANDOM_WORD = re.compile(r"(?<![\w+/-])(?=[A-Za-z_+/-]*\d)(?=[\d_+/-]*[A-Za-z])[\w+/-]{16,}")
_MAX_CREDENTIAL_BYTES = 4096
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".lz4")
_MIN_FILES_TO_CACHE = 64


def short(value: object) -> str:
    return digest(value)[:16]


def is_untracked(name: str, patterns: Iterable[str]) -> bool:
    """Whether a variable, a path, its file name or a folder above it matches the `untracked` setting."""
    names = [name, os.path.basename(name), *map(str, PurePosixPath(name).parents[:-1])] if patterns else []
    return any(fnmatch.fnmatchcase(each, os.path.normpath(pattern)) for pattern in patterns for each in names)


def variable_state(name: str, environment: Mapping[str, str]) -> str | None:
    """Return a variable's state, or None if it never counts."""
    if name.endswith("*"):
        states = {
            each: variable_state(each, environment) for each in environment if each.startswith(name[:-1])
        }
        return short({each: state for each, state in states.items() if state})
    value = environment.get(name)
    if is_placement_variable(name, environment):
        return MISSING if name in AMBIGUOUS else None  # Its next value may be a setting.
    if name.startswith("_STEPWELL") or is_secret_variable(name, value):
        return None
    if value is None:
        return MISSING
    # Of a URL with a login or a signature, all else counts.
    return short(secrets.mask_text(value, ()) if "://" in value else value)


def suffix_key(source: Source) -> str:
    return f"suffix:{source.pinned[:16]}"


def suffix_states(sources: Iterable[Source]) -> dict[str, str]:
    """Return the suffixes of sources by key. Sources with the same content share a key."""
    found: dict[str, list[str]] = {}
    for source in sources:
        *earlier, last = ["", *PurePosixPath(source.url.partition("?")[0]).suffixes]
        suffix = earlier[-1] + last if last in _COMPRESSED else last
        found.setdefault(suffix_key(source), []).append(suffix)
    return {key: " ".join(dict.fromkeys(suffixes)) for key, suffixes in found.items()}


def holds_only_secrets(path: str) -> bool:
    return is_credential_file(path) or (_is_dotenv(path) and file_state(path) == short([]))


def _is_dotenv(path: str) -> bool:
    return bool(re.search(r"(^\.env\b|\.env$)", os.path.basename(path)))


def is_credential_file(path: str) -> bool:
    """Whether a file holds a private key, or nothing but a token or a password."""
    if _KEY_FILE.search(path):
        return True
    try:
        is_small = os.path.isfile(path) and os.path.getsize(path) < _MAX_CREDENTIAL_BYTES
        text = Path(path).read_text("utf-8", "replace").strip() if is_small else ""
    except OSError:
        return False
    is_one_word = len(text.split()) == 1 and text[0] not in "{["
    is_token = is_one_word and is_secret_variable(Path(path).stem, text) and secrets.is_unusual(text)
    return is_token or "PRIVATE KEY-----" in text


def _without_secrets(text: str) -> str:
    text = _SETTING.sub(lambda pair: pair[1] if is_secret_variable(*pair.groups()) else pair[0], text)
    return _RANDOM_WORD.sub("", secrets.mask_text(text, ()))


def file_state(path: str) -> str:
    if not os.path.isfile(path):
        return exists_state(path)
    try:
        if _is_dotenv(path):  # Settings and secrets, side by side.
            lines = (line.partition("=") for line in Path(path).read_text("utf-8", "replace").splitlines())
            pairs = [(name.strip(), value.strip(" \"'")) for name, _, value in lines]
            settings = (pair for pair in pairs if pair[0] and not pair[0].startswith("#"))
            return short([pair for pair in settings if not is_secret_variable(*pair)])
        if _MIXED_FILE.search(path) and os.path.getsize(path) < _MAX_CREDENTIAL_BYTES:
            return short(_without_secrets(Path(path).read_text("latin-1")))
        return file_digest(list_files(path)[""])[:16]
    except OSError:
        return "unreadable"


def code_state(path: str) -> str:
    try:
        return syntax_state(Path(path).read_bytes())
    except OSError:
        return MISSING


def syntax_state(source: bytes) -> str:
    try:
        return short(syntax.dump(without_docstrings(ast.parse(source), source)))
    except (SyntaxError, ValueError, RecursionError):  # It may be meant for another Python.
        return short(source.hex())


def without_docstrings(tree: ast.Module, source: bytes) -> ast.Module:
    """Remove the docstrings, unless `__doc__` is read. Annotations stay, since argument parsers read them."""
    for node in ast.walk(tree) if b"__doc__" not in source else ():
        if isinstance(node, ast.Module | syntax.Definition) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def exists_state(path: str) -> str:
    found = stamp(path)
    return MISSING if found is None else FOLDER if found == FOLDER else "file"


def size_state(path: str) -> str:
    found = stamp(path)
    return MISSING if found is None else FOLDER if found == FOLDER else str(found[-1])


def link_state(path: str) -> str:
    if not os.path.islink(path):
        return MISSING
    target = os.path.join(os.path.dirname(path), os.readlink(path))
    return short(os.path.relpath(target) if target.startswith(f"{os.getcwd()}/") else target)


def belongs_to_a_tool(folder: str) -> bool:
    return any(os.path.lexists(os.path.join(folder, marker)) for marker in _NOT_DATA_MARKERS)


def is_noise(path: str) -> bool:
    """Whether an entry of a folder comes and goes as tools run: a store, a cache or one of our reports."""
    name = os.path.basename(path)
    if name in _NOISE:
        return True
    if os.path.isdir(path):
        holds_reports = name == "reports" and glob.glob("*_selection.json", root_dir=path)
        return bool(name.startswith(".") or belongs_to_a_tool(path) or holds_reports)
    stem = re.sub(r"(\.html|_selection\.json)$", "", path)
    return stem != path and os.path.exists(f"{stem}.html") and os.path.exists(f"{stem}_selection.json")


def glob_base(pattern: str) -> str:
    return os.path.dirname(re.split(r"[*?[]", pattern)[0])


def entries(kind: str, path: str) -> list[str] | None:
    """Return the paths in a folder, or those that match a glob. None if the folder cannot be listed."""
    if kind == "glob":
        return glob.glob(path, recursive=True)
    try:
        return [os.path.join(path, name) for name in os.listdir(path)]
    except OSError:
        return None


def files_below(folder: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """Yield a folder's data files. Python files are left out, since they count if they run."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link leads back up.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if is_wanted(os.path.join(parent, name)))
        paths = (os.path.join(parent, name) for name in sorted(names) if not name.endswith(".py"))
        yield from (path for path in paths if is_wanted(path) and not _KEY_FILE.search(path))


class Paths:
    """The states of paths, for a launch in `folder`."""

    def __init__(self, folder: str, untracked: Sequence[str]) -> None:
        self._folder, self._untracked = folder, untracked

    def state(self, kind: str, path: str) -> str:
        if kind in ("list", "glob"):
            if (found := entries(kind, path)) is None:
                return MISSING
            base = path if kind == "list" else glob_base(path)
            names = (
                os.path.relpath(each, base) + "/" * os.path.isdir(each) for each in self.shown(found, base)
            )
            return short(sorted(names))
        if kind == "tree":
            return self._tree_state(path) if os.path.isdir(path) else exists_state(path)
        return _STATES[kind](path)

    def is_untracked(self, path: str) -> bool:
        names = [path, os.path.relpath(path, self._folder)] if self._untracked else []
        return any(is_untracked(name, self._untracked) for name in names)

    def is_wanted(self, path: str) -> bool:
        return not (is_noise(path) or self.is_untracked(path))

    def shown(self, paths: Iterable[str], base: str) -> Iterator[str]:
        """Yield the paths that count, of those found below `base`."""
        wanted = {base: True}

        def counts(path: str) -> bool:
            if path not in wanted:
                parent = os.path.dirname(path)
                wanted[path] = len(path) <= len(base) or (counts(parent) and self.is_wanted(path))
            return wanted[path]

        return filter(counts, map(os.path.normpath, paths))

    def _tree_state(self, folder: str) -> str:
        files = {os.path.relpath(path, folder): path for path in files_below(folder, self.is_wanted)}
        cache_file = None
        if len(files) >= _MIN_FILES_TO_CACHE:  # The digests of small files are not cached one by one.
            found = [list_files(path)[""] for path in files.values() if os.path.isfile(path)]
            if all(file.marker for file in found):
                cache_file = cache_folder("digests") / digest(
                    [[each.url, each.size, each.marker] for each in found]
                )
        known = cache_file.read_text() if cache_file and cache_file.exists() else ""
        if len(known) != 64:
            known = digest({name: file_state(path) for name, path in files.items()})
            if cache_file:
                cache_file.write_text(known)
        return known[:16]


_STATES = {
    "file": file_state,
    "code": code_state,
    "exists": exists_state,
    "size": size_state,
    "link": link_state,
}
