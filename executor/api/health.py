"""Probes of a store and of a worker's disk, for `stepwell doctor`."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from executor.errors import StoreError
from executor.store.bucket import open_files
from executor.store.cache import cache_root
from executor.store.ledger import Ledger
from executor.store.records import new_id

_RACERS = 8


def probe_store(url: str) -> str | None:
    """Make a store at `url`, and raise unless it can do all that a launch needs. Returns any warning."""
    ledger = Ledger.open(url)
    ledger.prepare()
    files, folder, data = ledger.files, f"probe-{new_id()}", os.urandom(1000)
    with ThreadPoolExecutor(_RACERS) as pool:
        winners = sum(pool.map(lambda n: files.create(f"{folder}/race", b"%d" % n), range(_RACERS)))
    if winners != 1:
        raise StoreError(
            f"{winners} of {_RACERS} writers created one file in {url}, so two workers could both commit a "
            "step. Use a local folder, GCS, or an S3 service with conditional writes."
        )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "file").write_bytes(data)
        files.publish(Path(scratch), folder, ["file"])
    is_seen = files.read(f"{folder}/file") == data and sorted(files.names(folder)) == ["file", "race"]
    files.remove(folder)
    if not is_seen or files.exists(f"{folder}/file"):
        raise StoreError(f"{url} does not show its own changes at once. Turn off any cache in front of it.")
    return files.retention_warning()


def remove_folder(url: str, name: str) -> None:
    open_files(url).remove(name)


def free_space(out: Path) -> tuple[str, int]:
    """The folder where a step with this `ctx.out` needs room, and the bytes that are free there."""
    folder = cache_root() if out.is_relative_to(cache_root()) else out.parents[2]
    return str(folder), shutil.disk_usage(folder).free
