"""Adds runs to a local archive, for `pull` and `import`.

A new run is made in a scratch folder and renamed into place, and an update replaces one whole file at
a time with the metadata last. So after a kill every run is whole, and the next call sees what is left.
"""

import csv
import fcntl
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.archive.files import read_json, write_bytes, write_json
from analysis.archive.reader import CONFIG, HISTORY, METADATA, SUMMARY, SYSTEM, read_archive, run_folders
from analysis.archive.redact import redact
from analysis.errors import AnalysisError
from analysis.runs.run import Row, as_number

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class ArchiveWriter:
    root: Path
    scratch: Path
    folders: dict[str, Path]  # of the runs that were there when it was opened, by id

    def folder(self, run_id: str) -> Path:
        """Choose a run's folder. An id that is not a portable name gets a digest, to avoid collisions."""
        if run_id in self.folders:
            return self.folders[run_id]
        parent = self.root / "runs" if (self.root / "runs").is_dir() else self.root
        if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,79}", run_id) and run_id != "runs":
            folder = parent / run_id
            if not folder.exists() or (read_json(folder / METADATA) or {}).get("id") == run_id:
                return folder
        return parent / f"{slug(run_id)}.{digest(run_id)}"

    def rows(self, run_id: str) -> list[Row]:
        """Read the history that is already archived. A damaged one counts as none."""
        try:
            return [row for run in read_archive(self.folder(run_id)) for row in run.rows()]
        except AnalysisError:
            return []

    def save(
        self,
        metadata: dict[str, Any],
        config: dict[str, Any],
        summary: Row,
        rows: Iterable[Row] | None,
        system: Sequence[Row] | None = None,
        secrets: Sequence[str] = (),
    ) -> Path:
        """Save a run without its secrets. Where `rows` or `system` is None, what is there stays."""
        final = self.folder(metadata["id"])
        folder = final if final.exists() else Path(tempfile.mkdtemp(dir=self.scratch)) / "run"
        if rows is not None:
            write_bytes(folder / HISTORY, _compressed(rows, secrets))
        if system is not None:
            write_bytes(folder / SYSTEM, _system_csv(system))
        write_json(folder / CONFIG, redact(config, secrets))
        write_json(folder / SUMMARY, redact(summary, secrets))
        write_json(folder / METADATA, redact(metadata, secrets) | {"id": metadata["id"]})
        folder.rename(final)
        return final

    def update_manifest(self, entries: Iterable[dict[str, Any]], **about: Any) -> None:
        """Merge entries into the manifest. Another tool's manifest is left alone."""
        path, old = self._manifest()
        runs = {entry["id"]: entry for entry in [*old.get("runs", []), *entries]}
        totals = {
            "file_errors": sum(len(entry.get("file_errors", [])) for entry in runs.values()),
            "failed_runs": sum("error" in entry for entry in runs.values()),
        }
        write_json(path, {"format": 1} | old | about | totals | {"runs": list(runs.values())})

    def _manifest(self) -> tuple[Path, dict[str, Any]]:
        path = self.root / MANIFEST
        if path.exists() and not (isinstance(old := read_json(path), dict) and "failed_runs" in old):
            path = self.root / f"stepwell_{MANIFEST}"
        return path, read_json(path) or {}


@contextmanager
def open_archive(out: str | os.PathLike[str]) -> Iterator[ArchiveWriter]:
    if "://" in os.fspath(out):
        raise AnalysisError(f"An archive is written to a local folder, not {out}. Copy it there afterwards.")
    root = Path(out).absolute()
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = os.open(root, os.O_RDONLY)
    except OSError as error:
        raise AnalysisError(f"Cannot use {out} as a folder: {error.strerror}.") from error
    scratch = root / ".partial"
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AnalysisError(f"Another pull or import is writing {out}. Wait for it to end.") from None
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        known = {}
        for folder in map(Path, run_folders(root)):
            if folder == root:
                raise AnalysisError(f"{out} is one run's folder. Give the archive above it.")
            metadata = read_json(folder / METADATA)
            known[str((isinstance(metadata, dict) and metadata.get("id")) or folder.name)] = folder
        try:
            yield ArchiveWriter(root, scratch, known)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.close(lock)


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:48].strip("-") or "run"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]


def _compressed(rows: Iterable[Row], secrets: Sequence[str]) -> bytes:
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as file:
        for row in rows:
            file.write(json.dumps(redact(row, secrets), default=str).encode() + b"\n")
    return buffer.getvalue()


def _system_csv(samples: Sequence[Row]) -> bytes:
    names = list(dict.fromkeys(name for sample in samples for name in sample))
    text = io.StringIO()
    writer = csv.writer(text)
    # Cells hold only numbers, and a heading that a spreadsheet would take for a formula gets a quote.
    writer.writerow(f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in names)
    writer.writerows([as_number(sample.get(name)) for name in names] for sample in samples)
    return text.getvalue().encode()
