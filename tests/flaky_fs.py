"""A store for fault runs: a folder used like a bucket, which fails or kills its caller on demand.

Faults are armed by files in $FLAKY_FAULTS. While `outage` exists there, requests fail, some of them after
taking effect. A file `kill-<moment>` is taken by the first process to reach that moment, which then dies.
"""

import contextlib
import os
import random
import shutil
import signal
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

MOMENTS = ("in a checkpoint", "in a copy", "before a commit", "after a commit")


def install(folder):
    """Returns the variables that make flaky:// known to Python processes."""
    record = folder / "flaky_fs-1.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text("Name: flaky-fs\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[fsspec.specs]\nflaky = flaky_fs:Flaky\n")
    shutil.copy(__file__, folder)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "FLAKY_FAULTS": str(folder)}


def _faults():
    return Path(os.environ["FLAKY_FAULTS"])


def _maybe_fail():
    if (_faults() / "outage").exists() and random.random() < 0.5:
        raise ConnectionError("the store is having a bad moment")


def _maybe_die(moment):
    with contextlib.suppress(FileNotFoundError):
        (_faults() / f"kill-{moment}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


class Flaky(LocalFileSystem):
    protocol = "flaky"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("flaky://"))

    def unstrip_protocol(self, name):
        return f"flaky://{name}"

    def cat_file(self, path, start=None, end=None, **kwargs):
        _maybe_fail()
        return Path(path).read_bytes()[start:end]

    def ls(self, path, **kwargs):
        _maybe_fail()
        listing = super().ls(path, **kwargs)
        return [
            item for item in listing if "/.draft" not in (item["name"] if isinstance(item, dict) else item)
        ]

    def pipe_file(self, path, value, mode="overwrite"):
        is_commit = "/records/" in path and path.endswith(".end") and b'"outcome": "done"' in value
        _maybe_fail()
        if is_commit:
            _maybe_die("before a commit")
        draft = Path(path).with_name(f".draft{os.urandom(8).hex()}")
        draft.write_bytes(value)
        try:
            (os.link if mode == "create" else os.replace)(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        if is_commit:
            _maybe_die("after a commit")
        _maybe_fail()

    def put_file(self, source, path, **kwargs):
        _maybe_fail()
        data = Path(source).read_bytes()
        Path(path).write_bytes(data[: len(data) // 2])
        _maybe_die(
            "in a copy" if "/copy_of" in path else "in a checkpoint" if "/checkpoints/" in path else "never"
        )
        Path(path).write_bytes(data)
