"""Copies a W&B run's files into `files/`, checked against their checksums and without their secrets."""

import base64
import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from analysis.archive.files import read_json, write_json
from analysis.archive.redact import redact_text
from analysis.errors import AnalysisError


def pull_files(
    remote: Any, folder: Path, scratch: Path, secrets: Sequence[str], download: bool
) -> tuple[int, dict[str, Exception]]:
    """Download new and changed files. Returns how many were fetched, and each failure by name."""
    listed = list(remote.files(per_page=200))
    about = [{"name": f.name, "size": f.size, "md5": f.md5, "updated_at": f.updated_at} for f in listed]
    write_json(folder / "files_manifest.json", about)
    notes = read_json(folder / "downloaded_files.json")
    notes = notes if isinstance(notes, list) else []
    have = {note["name"]: note for note in notes if isinstance(note, dict) and "name" in note}
    fetched, errors = 0, {}
    for file, entry in zip(listed, about, strict=True) if download else ():
        try:
            target = _inside(folder / "files", file.name)
            note = have.get(file.name, {})
            if (
                note.items() >= entry.items()
                and target.is_file()
                and target.stat().st_size == note.get("saved_size")
            ):
                continue
            # A kill can leave a file in place without a note of it.
            if file.md5 and checksum(target) == file.md5:
                redacted = _redact(target, secrets)
            else:
                redacted = _fetch(file, target, scratch, secrets)
                fetched += 1
            have[file.name] = entry | {"saved_size": target.stat().st_size, "redacted": redacted}
        except Exception as error:  # the client raises a dozen unrelated types
            errors[file.name] = error
    write_json(folder / "downloaded_files.json", list(have.values()))
    return fetched, errors


def checksum(path: Path) -> str | None:
    """Compute a file's checksum as W&B does: MD5, in base64."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return base64.b64encode(hashlib.file_digest(file, "md5").digest()).decode()


def _inside(folder: Path, name: str) -> Path:
    target = (folder / name).resolve()
    if folder.resolve() not in target.parents or ".." in name.replace("\\", "/").split("/"):
        raise AnalysisError("its name points outside the run's folder")
    return target


def _fetch(file: Any, target: Path, scratch: Path, secrets: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        with file.download(root=folder) as opened:
            path = Path(opened.name)
        # An object that was uploaded in parts has no plain MD5, and then only its size can be checked.
        plain = len(file.md5 or "") == 24
        if not (checksum(path) == file.md5 if plain else file.size in (0, path.stat().st_size)):
            raise AnalysisError("what arrived does not match the size and checksum that W&B lists")
        redacted = _redact(path, secrets)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    return redacted


def _redact(path: Path, secrets: Sequence[str]) -> bool:
    """Redact a text file in place, and return whether it changed. Binary files are skipped."""
    changed = False
    with path.open("rb") as file, tempfile.TemporaryDirectory(dir=path.parent) as folder:
        if b"\0" in file.read(8192):
            return False
        file.seek(0)
        with (copy := Path(folder, "copy")).open("wb") as out:
            for line in file:
                cleaned = redact_text(line.decode("latin-1"), secrets).encode("latin-1")
                changed |= cleaned != line
                out.write(cleaned)
        if changed:
            copy.replace(path)
    return changed
