"""The task file for one allocation."""

import contextlib
import math
import re
import shlex
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from executor.backends.allocations.kit import KEY_VARIABLE, Kit
from executor.backends.allocations.provider import Size
from executor.config.regions import SkyPilotSettings
from executor.hardware.accelerators import Demand
from executor.worker import libraries, provenance

_KIT = "~/.stepwell/kit"
_ENVIRONMENT = "~/.stepwell/env"
_SETUP_SECONDS = 1800  # SkyPilot's own timer does not run during a set-up, which is billed.
_DEFAULT_DISK_GB = 256  # SkyPilot's.
_SYSTEM_GB = 64  # A step's `disk` must be free after the image and the libraries.
_SPELLINGS = {"A100-80G": "A100-80GB", "A100-40G": "A100"}


def make_task(settings: SkyPilotSettings, id: str, size: Size, kit: Kit) -> dict[str, Any]:
    wanted = size.demand
    python = settings.python or ("python" if settings.setup is not None else f"{_ENVIRONMENT}/bin/python")
    setup = settings.setup
    if setup is None and not settings.python:
        setup = _install_libraries(kit.config.libraries, wanted)
    return {
        "name": "stepwell",
        "num_nodes": 1 if wanted.is_tpu else wanted.hosts,  # A slice is one node to SkyPilot.
        "resources": _resources(settings, size),
        "file_mounts": {_KIT: str(kit.folder)},
        "secrets": {KEY_VARIABLE: None},  # The command takes its value from the environment.
        **({"setup": f"timeout {_SETUP_SECONDS} bash -ec {shlex.quote(setup)}"} if setup else {}),
        "run": f"exec {_path(python)} -P {_KIT}/start.py {__package__} {id}",
    }


def _resources(settings: SkyPilotSettings, size: Size) -> dict[str, Any]:
    """Lower bounds only, so that SkyPilot is free to choose the cheapest machine that meets them."""
    wanted, resources = size.demand, dict(settings.resources)
    resources |= {
        name: value for name in ("infra", "use_spot", "image_id") if (value := getattr(settings, name))
    }
    if wanted.is_tpu:
        resources["accelerators"] = f"tpu-{wanted.kind}"
    elif wanted.chips:
        resources["accelerators"] = f"{_SPELLINGS.get(wanted.kind, wanted.kind)}:{wanted.chips}"
    if wanted.cpus > 1:
        resources["cpus"] = f"{math.ceil(wanted.cpus)}+"
    if wanted.memory:
        resources["memory"] = f"{math.ceil(wanted.memory / 2**30)}+"
    disk = max(
        settings.disk_size or _DEFAULT_DISK_GB, math.ceil(size.disk / 1e9) + _SYSTEM_GB if size.disk else 0
    )
    return resources | {"disk_size": disk}


def _install_libraries(imported: Iterable[str], wanted: Demand) -> str:
    """A script that installs what Stepwell and the project import, at this machine's versions."""
    versions = {
        name: libraries.release(v) for name, v in provenance.libraries().items() if _is_published(name)
    }
    own = {re.split(r"[^\w.-]", each)[0] for each in _own_requirements()}
    names = sorted({*map(provenance.normalize, own), *imported}.intersection(versions) - {"ray"})
    if "jax" in names and wanted.chips:
        names.append("jax[tpu]" if wanted.is_tpu else "jax[cuda12]")
    pins = shlex.join(f"{name}=={version}" for name, version in versions.items())
    return (
        'export PATH="$PATH:$HOME/.local/bin"\n'  # SkyPilot puts uv there.
        f"uv venv --quiet --python {sys.version_info.major}.{sys.version_info.minor} {_ENVIRONMENT}\n"
        f"printf '%s\\n' {pins} > {_ENVIRONMENT}/pins.txt\n"
        f"uv pip install --quiet --compile-bytecode --python {_ENVIRONMENT} "
        f"--constraint {_ENVIRONMENT}/pins.txt {shlex.join(names)}\n"
    )


def _own_requirements() -> list[str]:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.requires("stepwell") or []
    return []


def _is_published(name: str) -> bool:
    """Whether it came from an index. If it came from a folder or git, its name there is a stranger's."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return name != "stepwell" and metadata.distribution(name).read_text("direct_url.json") is None
    return False


def _path(path: str) -> str:
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
