"""The steps that the doctor runs. Each takes the one before, so that they need only one machine."""

import contextlib
import hashlib
import json
import os
import platform
import signal
import subprocess
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from executor import Artifact, Context, UsageError, step
from executor.api.health import free_space

TOKEN = "DOCTOR_TOKEN"
_LIBRARIES = ("jax", "jaxlib", "marin-levanter", "torch", "transformers", "numpy", "fsspec", "gcsfs", "s3fs")
_PIECES, _PIECE_BYTES = 8, 2**22
_NOTICE_SECONDS = 30


def library_versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name).partition("+")[0]
    return versions


@step(version="1")
def inspect_worker(ctx: Context, secrets: list[str]) -> dict:
    print(f"This line must not show {os.environ.get(TOKEN)}")
    return {
        "libraries": library_versions(),
        "missing": [name for name in secrets if name not in os.environ],
        "disk": free_space(ctx.out),
    }


@step(version="1")
def stop_and_resume(ctx: Context, after: Artifact) -> dict:
    """Give itself a stop notice and checkpoint. The next attempt reads the checkpoint back."""

    def content(name: str) -> bytes:
        return hashlib.sha256(name.encode()).digest() * (_PIECE_BYTES // 32)

    def write(path: Path) -> None:
        path.write_bytes(content(path.name))

    if last := ctx.last_checkpoint:
        names = [f"{rank}-{number}" for rank in range(ctx.hosts) for number in range(_PIECES)]
        if wrong := [name for name in names if (last.path / name).read_bytes() != content(name)]:
            raise UsageError(f"The checkpoint came back with another {wrong[0]}. Use another store.")
        return json.loads((last.path / "timing.json").read_bytes())
    os.kill(os.getpid(), signal.SIGTERM)
    for _ in range(10 * _NOTICE_SECONDS):
        if ctx.stopping:
            with ctx.checkpoint(1) as folder:
                started = time.monotonic()
                for each in [
                    ctx.write_in_background(folder / f"{ctx.rank}-{n}", write) for n in range(_PIECES)
                ]:
                    each.result()
                if ctx.rank == 0:
                    rate = _PIECES * _PIECE_BYTES / (time.monotonic() - started)
                    (folder / "timing.json").write_text(json.dumps({"bytes_per_second": rate}))
        time.sleep(0.1)
    raise UsageError(
        "SIGTERM did not reach the step as a notice. Remove whatever ignores or blocks it there."
    )


@step(version="1", warm="posttrain")
def list_devices(ctx: Context, after: Artifact) -> dict:
    """Name the accelerators that the step was promised, and those that it can use."""
    promised = ctx.hardware if ctx.hardware and ctx.hardware.device != "cpu" else None
    if find_spec("jax"):
        import posttrain.nn  # noqa: F401, I001  (sets JAX's environment)
        import jax

        names = [device.device_kind for device in jax.local_devices() if device.platform != "cpu"]
        library, is_hidden = "JAX", jax.config.jax_platforms == "cpu"
    else:
        library, is_hidden, names = "nvidia-smi", False, []
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
            names = subprocess.check_output(query, text=True, timeout=60).splitlines()
    wanted = promised and {
        "kind": promised.kind,
        "device": promised.device,
        "chips": promised.chips // ctx.hosts,
    }
    return {"promised": wanted, "found": names, "library": library, "hidden": is_hidden}
