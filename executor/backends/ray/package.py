"""The archive that a cluster gets: Stepwell itself, and the user's project under `project/`."""

import hashlib
import io
import os
import re
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from executor.errors import UsageError
from executor.identity.snapshot import OWN_PACKAGES, in_project
from executor.worker.bundle import Bundle
from stepwell_common.text import size

MAX_BYTES = 90 * 2**20  # Ray's own limit is 100 MiB.
PROJECT = "project"
# A folder that holds one of these is a store, a run in an archive, or a virtual environment.
_NOT_CODE_MARKERS = {"stepwell-store.json", "run_metadata.json", "pyvenv.cfg", "conda-meta"}
_NOT_CODE_FOLDERS = {"__pycache__", "node_modules", "wandb"}
_KEY_SUFFIXES = (".env", ".pem", ".key", "credentials.json", "secrets.toml", "secrets.yaml", "secrets.json")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")


@dataclass(frozen=True)
class Package:
    name: str
    data: bytes


def project_root() -> Path:
    """The git checkout that holds the experiment, or else the working directory, or else its own folder."""
    entries = (entry or "." for entry in sys.path)
    folder = Path(
        next((entry for entry in entries if os.path.isdir(entry) and in_project(entry)), ".")
    ).absolute()
    is_below = folder.is_relative_to(Path.cwd()) and not Path.home().is_relative_to(Path.cwd())
    checkouts = (parent for parent in (folder, *folder.parents) if (parent / ".git").exists())
    return next(checkouts, Path.cwd() if is_below else folder)


def make_package(root: Path, bundle: Bundle, without: Iterable[str], also: Iterable[str] = ()) -> Package:
    """`without` are paths that must not travel this way, and `also` are paths that must."""
    files = {path: path.stat().st_size for path in {*_project_files(root, set(without)), *map(Path, also)}}
    _check_size(root, files)
    contents = {f"{PROJECT}/{path.relative_to(root)}": path.read_bytes() for path in files}
    contents = {name: data for name, data in contents.items() if not _PRIVATE_KEY.search(data)}
    # These go as they were hashed, whatever was edited since.
    for file in [*bundle.modules.values(), *bundle.scripts]:
        if Path(file.path).is_relative_to(root):
            contents[f"{PROJECT}/{Path(file.path).relative_to(root)}"] = file.source
    for package in filter(Path.is_dir, OWN_PACKAGES):
        contents |= {
            str(path.relative_to(package.parent)): path.read_bytes() for path in _walk(package, set())
        }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(contents.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return Package(f"_ray_pkg_{hashlib.sha256(buffer.getvalue()).hexdigest()[:32]}.zip", buffer.getvalue())


def _project_files(root: Path, without: set[str]) -> Iterator[Path]:
    if (root / ".git").exists():
        command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
        ignored = os.fsdecode(subprocess.run(command, cwd=root, capture_output=True).stdout)
        without |= {str(root / name) for name in ignored.split("\0") if name}
    return _walk(root, without)


def _walk(root: Path, without: set[str]) -> Iterator[Path]:
    for folder, subfolders, names in root.walk():
        if folder != root and not _NOT_CODE_MARKERS.isdisjoint([*names, *subfolders]):
            subfolders.clear()
            continue

        def travels(name: str, folder: Path = folder) -> bool:
            hidden = name.startswith(".") or name in _NOT_CODE_FOLDERS or name.endswith(_KEY_SUFFIXES)
            return not hidden and str(folder / name) not in without

        subfolders[:] = filter(travels, subfolders)
        yield from filter(Path.is_file, (folder / name for name in names if travels(name)))


def _check_size(root: Path, files: dict[Path, int]) -> None:
    if sum(files.values()) > MAX_BYTES:
        parts: Counter[str] = Counter()
        for path, bytes in files.items():
            parts[path.relative_to(root).parts[0]] += bytes
        largest = ", ".join(f"{name} ({size(bytes)})" for name, bytes in parts.most_common(5))
        raise UsageError(
            f"The project {root} has {size(parts.total())}, and at most {size(MAX_BYTES)} can travel to a "
            f"cluster. Its largest parts are {largest}. Move them out, have git ignore them, or pass them "
            "as a Source."
        )
