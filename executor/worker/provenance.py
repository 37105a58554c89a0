"""Provenance that is not in a step's hash: the command, the git state and library versions."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

VARIABLE = "_STEPWELL_PROVENANCE"  # Passes the launch's provenance to a coordinator on a cluster.
_MAX_DIRTY_FILES = 200


def of_launch() -> dict[str, Any]:
    if VARIABLE in os.environ:
        return json.loads(os.environ[VARIABLE])
    script = Path(sys.argv[0]).absolute()
    in_script_folder = script.suffix == ".py" and script.name != "__main__.py" and script.is_file()
    return {
        "command": [Path(sys.executable).name, *sys.orig_argv[1:]],
        "directory": os.getcwd(),
        "git": _git_state(script.parent if in_script_folder else Path.cwd()),
    }


def _git_state(folder: Path) -> dict[str, Any] | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-renames", "-z"]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    entries = os.fsdecode(output).split("\0")
    commit = next(entry.split()[-1] for entry in entries if entry.startswith("# branch.oid"))
    fields_before_path = {"1": 8, "u": 10, "?": 1}
    dirty = [e.split(" ", fields_before_path[e[0]])[-1] for e in entries if e[:1] in fields_before_path]
    return {"commit": None if commit == "(initial)" else commit, "dirty": dirty[:_MAX_DIRTY_FILES]}


def normalize(distribution: str) -> str:
    return distribution.lower().replace("_", "-")


def libraries() -> dict[str, str]:
    """The version of Python and of each installed distribution.

    Read from folder names, since `importlib.metadata` would parse every distribution's metadata.
    """
    found = {"python": sys.version.split()[0]}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                found.setdefault(normalize(name), version)
    return dict(sorted(found.items()))
