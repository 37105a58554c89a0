"""The zip file that a remote machine gets: Stepwell itself, and the user's project under `project/`."""

import contextlib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from executor.errors import UsageError
from executor.identity import edits
from executor.identity.graph import Graph
from executor.identity.snapshot import OWN_PACKAGES, in_project
from executor.store.files import local_path
from executor.worker.bundle import Bundle
from stepwell_common import secrets
from stepwell_common.text import listed, printable, size

MAX_BYTES = 90 * 2**20  # Under the lowest limit of any backend: Ray's 100 MiB.
_PROJECT = "project"
_UNPACKED = Path(__file__).parents[3]  # On a remote machine, this file is part of the package.
UNPACKED_PROJECT = _UNPACKED / _PROJECT
# A folder that holds one of these is a store, a run in an archive, or a virtual environment.
_NOT_CODE_MARKERS = {"stepwell-store.json", "run_metadata.json", "pyvenv.cfg", "conda-meta"}
_NOT_CODE_FOLDERS = {"__pycache__", "node_modules", "wandb"}
_KEY_SUFFIXES = (".env", ".pem", ".key", "credentials.json", "secrets.toml", "secrets.yaml", "secrets.json")
_NOT_UTF8 = re.compile("[\\udc80-\\udcff]")  # How Python escapes such bytes in a name.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")


@dataclass(frozen=True)
class Package:
    digest: str
    data: bytes
    paths: frozenset[str] = frozenset()  # The project's files that it holds, and their folders.


def project_root() -> Path:
    """Return the experiment's git checkout, or else the working directory, or else its own folder."""
    entries = filter(os.path.isdir, (entry or "." for entry in sys.path))
    folder = Path(next(filter(in_project, entries), ".")).absolute()
    is_below = folder.is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd())
    checkouts = (parent for parent in (folder, *folder.parents) if (parent / ".git").exists())
    return next(checkouts, Path.cwd() if is_below else folder)


def local_source_files(graph: Graph) -> list[str]:
    sources = {source for node in graph.nodes.values() for source in node.sources if source.is_copied}
    return [file for source in sources if local_path(source.url) for file in source.files]


def python_path() -> str:
    """Return the PYTHONPATH with which a remote process imports Stepwell from the unpacked package."""
    return os.pathsep.join(filter(None, [str(_UNPACKED), os.environ.get("PYTHONPATH")]))


def make_package(
    root: Path, bundle: Bundle, exclude: Iterable[str], include: Collection[str] = ()
) -> Package:
    """Zip the project, without ignored files, secrets, stores and `exclude`, but with `include`."""
    files = {path: path.stat().st_size for path in {*_project_files(root, set(exclude)), *map(Path, include)}}
    _check_size(root, files)
    if odd := sorted(name for path in files if _NOT_UTF8.search(name := str(path.relative_to(root)))):
        raise UsageError(
            f"{odd[0]!a} cannot be sent to a cluster, since its name is not UTF-8. Rename it, or have git "
            "ignore it."
        )
    # Send the bytes that were hashed, even if the files were edited since.
    code = {Path(file.path): file.source for file in [*bundle.modules.values(), *bundle.scripts]}
    project = _without_secrets(root, {path: path.read_bytes() for path in files if path not in code}, include)
    project |= {path: source for path, source in code.items() if path.is_relative_to(root)}
    contents = {f"{_PROJECT}/{path.relative_to(root)}": data for path, data in project.items()}
    programs = {f"{_PROJECT}/{path.relative_to(root)}" for path in project if os.access(path, os.X_OK)}
    for package in filter(Path.is_dir, OWN_PACKAGES):
        for path in _walk(package, set()):
            contents[str(path.relative_to(package.parent))] = path.read_bytes()
    if originals := edits.originals():
        contents[edits.ORIGINALS] = json.dumps(originals).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(contents.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o700 if name in programs else 0o600) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    paths = frozenset(str(each) for path in project for each in (path, *path.parents))
    return Package(hashlib.sha256(buffer.getvalue()).hexdigest()[:32], buffer.getvalue(), paths)


def link_what_was_left_out(root: Path) -> None:
    """On a machine that shares the project's disk, link to whatever of `root` its copy lacks.

    Otherwise a step that looks for an ignored file, or lists a linked folder, would quietly find nothing.
    """
    for folder, _, _ in list(UNPACKED_PROJECT.walk()):
        original = root / folder.relative_to(UNPACKED_PROJECT)
        with contextlib.suppress(OSError):
            for name in {*os.listdir(original)} - {*os.listdir(folder), ".git", "__pycache__"}:
                (folder / name).symlink_to(original / name)


def _without_secrets(root: Path, files: dict[Path, bytes], named: Iterable[str]) -> dict[Path, bytes]:
    """Leave out private keys, and files that hold a secret unless the user has committed or named them."""
    if root == UNPACKED_PROJECT:  # A coordinator passes on what it was sent, and has no git to ask.
        return files
    chosen = {*named, *_git_files(root, "--cached", "--recurse-submodules")}
    left_out = {
        path
        for path, data in files.items()
        if _PRIVATE_KEY.search(data)
        or (str(path) not in chosen and secrets.occurs_in(data.decode("latin-1")))
    }
    if left_out:
        names = listed(sorted(str(path.relative_to(root)) for path in left_out), limit=20)
        fix = "Pass secrets with .options(secrets=[...]), or a file that a step needs as a Source."
        print(
            printable(f"note: not sent to the cluster, for holding a secret: {names}. {fix}"), file=sys.stderr
        )
    return {path: data for path, data in files.items() if path not in left_out}


def _project_files(root: Path, exclude: set[str]) -> Iterator[Path]:
    return _walk(
        root, exclude | _git_files(root, "--others", "--ignored", "--exclude-standard", "--directory")
    )


def _git_files(root: Path, *flags: str) -> set[str]:
    if not (root / ".git").exists():
        return set()
    names = subprocess.run(["git", "ls-files", "-z", *flags], cwd=root, capture_output=True).stdout
    return {str(root / name) for name in os.fsdecode(names).split("\0") if name}


def _walk(root: Path, exclude: set[str]) -> Iterator[Path]:
    for folder, subfolders, names in root.walk():
        if folder != root and not _NOT_CODE_MARKERS.isdisjoint([*names, *subfolders]):
            subfolders.clear()
            continue

        def is_included(name: str, folder: Path = folder) -> bool:
            hidden = name.startswith(".") or name in _NOT_CODE_FOLDERS or name.endswith(_KEY_SUFFIXES)
            return not hidden and str(folder / name) not in exclude

        subfolders[:] = filter(is_included, subfolders)
        yield from filter(Path.is_file, (folder / name for name in names if is_included(name)))


def _check_size(root: Path, files: dict[Path, int]) -> None:
    if sum(files.values()) > MAX_BYTES:
        sizes: Counter[str] = Counter()
        for path, bytes in files.items():
            sizes[path.relative_to(root).parts[0]] += bytes
        largest = ", ".join(f"{name} ({size(bytes)})" for name, bytes in sizes.most_common(5))
        raise UsageError(
            f"The project {root} has {size(sizes.total())}, and at most {size(MAX_BYTES)} can be sent to a "
            f"cluster. Its largest parts are {largest}. Move them out, have git ignore them, or pass them "
            "as a Source."
        )
