"""A snapshot: a trainer's own checkpoint, with a `stepwell` folder for what an exact resume also needs.

    stepwell/snapshot.json    the stages so far, and the trainer's other checkpoints
    stepwell/rank-N.pickle    what each rank has that the trainer does not save, such as running sums
    stepwell/files/N          a checkpoint that the trainer will want back, such as its best

Each attempt has a new output folder, so those checkpoints are put back in it. These names are stored.
"""

from __future__ import annotations

import json
import os
import pickle
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

OWN = "stepwell"
MANIFEST = f"{OWN}/snapshot.json"


def roots() -> list[str]:
    return [os.environ["STEPWELL_OUT"], os.environ["STEPWELL_CHECKPOINTS"]]


def is_private(path: str) -> bool:
    """Whether a path is this attempt's alone. Any other may be written by other members of a sweep."""
    return any(f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(root)}/") for root in roots())


def link(source: Any, target: Any) -> None:
    """Give a file a second name, which outlives the first. Where that is impossible, copy it."""
    try:
        os.link(source, target)
    except FileExistsError:  # Another host shares this disk.
        pass
    except OSError:
        shutil.copy2(source, target)


def duplicate(source: Any, target: Any, copy: Callable[[Any, Any], object] = link) -> None:
    """Duplicate a trainer's checkpoint, which is a file or a folder, unless the target exists."""
    if os.path.lexists(target):
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.isdir(source):
        ours = shutil.ignore_patterns(OWN, ".stepwell-*")
        shutil.copytree(source, target, copy_function=copy, ignore=ours, dirs_exist_ok=True)
    else:
        copy(source, target)


def _sizes(path: str) -> list[int]:
    files = [Path(path), *Path(path).rglob("*")]
    return sorted(file.stat().st_size for file in files if file.is_file())


class Snapshot:
    def __init__(self, folder: Path, copy: Callable[[Any, Any], object] = link) -> None:
        """`copy` must really copy if the trainer overwrites its files."""
        self.folder, self.copy = folder, copy

    @property
    def _manifest(self) -> dict[str, Any]:
        return json.loads((self.folder / MANIFEST).read_text())

    @property
    def stages(self) -> list[str]:
        """The labels of the program's stages, up to the one that it was taken in."""
        return self._manifest["stages"]

    def save_rank(self, rank: int, state: dict[str, Any]) -> None:
        (self.folder / OWN).mkdir(parents=True, exist_ok=True)
        (self.folder / OWN / f"rank-{rank}.pickle").write_bytes(pickle.dumps(state))

    def load_rank(self, rank: int) -> dict[str, Any]:
        """Return a rank's state. A rank that the earlier attempt did not have gets the leader's."""
        file = self.folder / OWN / f"rank-{rank}.pickle"
        return pickle.loads((file if file.exists() else file.with_name("rank-0.pickle")).read_bytes())

    def complete(
        self, stages: list[str], existing: Iterable[str], needed: Collection[Any], same: str = ""
    ) -> None:
        """List the trainer's `existing` checkpoints, and take in those `needed`. This one is `same`."""
        entries = []
        paths = {path for path in existing if path and os.path.exists(path) and is_private(path)}
        for index, path in enumerate(sorted(paths)):
            inside = "." if path == same else f"{OWN}/files/{index}" if path in needed else None
            if inside:
                duplicate(path, self.folder / inside, self.copy)
            time = os.path.getmtime(path)
            entries.append(
                {"path": os.path.abspath(path), "inside": inside, "sizes": _sizes(path), "time": time}
            )
        manifest = {"stages": stages, "roots": roots(), "checkpoints": entries}
        (self.folder / MANIFEST).write_text(json.dumps(manifest))

    def put_back(self) -> None:
        """Restore the checkpoints that were taken in, and those that are still whole where they were."""
        for entry in self._manifest["checkpoints"]:
            path, inside = entry["path"], entry["inside"]
            if inside or _sizes(path) == entry["sizes"] != []:
                duplicate(self.folder / inside if inside else path, target := self.moved(path), self.copy)
                if os.path.isdir(target):  # Trainers delete the oldest first.
                    os.utime(target, (entry["time"], entry["time"]))

    def moved(self, value: Any) -> Any:
        """Replace paths in the earlier attempt's folders with their places in this one's, in a dict too."""
        if isinstance(value, dict):
            return {self.moved(key): self.moved(each) for key, each in value.items()}
        for index, old in enumerate(self._manifest["roots"] if isinstance(value, str) else ()):
            for resolve in (os.path.abspath, os.path.realpath):  # Lightning resolves links.
                if f"{value}/".startswith(f"{resolve(old)}/"):
                    return resolve(roots()[index]) + value[len(resolve(old)) :]
        return value


def last() -> Snapshot | None:
    """Return the snapshot that this attempt resumes from. A checkpoint that the program reported is none."""
    folder = os.environ.get("STEPWELL_RESUME")
    return Snapshot(Path(folder)) if folder and os.path.exists(f"{folder}/{MANIFEST}") else None
