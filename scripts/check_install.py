#!/usr/bin/env python
"""Install Stepwell outside the checkout, as a user would, and follow what `stepwell init` says to do.

By default this checks the wheel with uv. `--all` also checks pip, and a git URL of the last commit with both.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("executor", "posttrain", "analysis", "stepwell", "stepwell_common", "stepwell_hooks")
HEAVY = {"jax", "ray", "pandas", "wandb", "torch"}
UV = shutil.which("uv") or str(ROOT / ".uv/bin/uv")
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("STEPWELL_", "WANDB_", "PYTHON", "VIRTUAL_ENV"))
}


def call(*argv: object, cwd: Path, env: dict[str, str] = ENVIRONMENT, status: int = 0) -> str:
    """Returns what it printed: its standard output, or if it is meant to fail, its standard error."""
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, f"{argv} ended with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done.stderr if status else done.stdout


def build_wheel(folder: Path) -> Path:
    call(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT)) for path in paths if "__pycache__" not in path.parts}
    wanted |= {f"{package}/py.typed" for package in PACKAGES}
    assert shipped == wanted, f"The wheel and the packages differ in {sorted(shipped ^ wanted)}"
    return wheel


def install(requirement: object, installer: str, venv: Path) -> None:
    """The libraries are not pinned here, since they are not for a user."""
    if installer == "uv":
        call(UV, "venv", "--python", sys.executable, venv, cwd=venv.parent)
        call(UV, "pip", "install", "--python", venv, requirement, cwd=venv.parent)
    else:
        call(sys.executable, "-m", "venv", venv, cwd=venv.parent)
        call(venv / "bin/pip", "install", requirement, cwd=venv.parent)
    installed = {path.name for path in venv.glob("lib/*/site-packages/*")}
    assert not installed & HEAVY, f"The base install has {installed & HEAVY}"


def use(venv: Path, folder: Path) -> None:
    env = ENVIRONMENT | {"PATH": f"{venv}/bin:{os.defpath}", "XDG_CACHE_HOME": str(folder / "cache")}
    demo = folder / "demo"

    def shell(script: str, cwd: Path = demo, status: int = 0) -> str:
        return call("sh", "-ec", script, cwd=cwd, env=env, status=status)

    shell(shell("stepwell init demo", folder).partition("Next:")[2], folder)
    verdict = json.loads((demo / "report_selection.json").read_text())["verdict"]
    assert verdict["status"] == "decided", verdict
    assert (demo / "report.html").stat().st_size > 10**6, "The report lacks its script for drawing"
    steps = json.loads(shell("python demo/experiment.py --store demo/outputs --json", folder))["steps"]
    assert {step["state"] for step in steps} == {"cached"}, steps

    # What needs an extra gives a command that installs it.
    hint = shell("python dpo.py", status=2).partition("run: ")[2]
    assert "marin-levanter==" in hint, hint
    hint = shell("stepwell sweep sweep.yaml --store s3://none", status=2).partition("run: ")[2]
    env["PATH"] += f":{Path(UV).parent}"
    shell(f"{hint.strip()} --dry-run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="all four ways of installing")
    every_way = parser.parse_args().all
    with tempfile.TemporaryDirectory() as scratch:
        origins = {"wheel": build_wheel(Path(scratch)), "git": f"git+{ROOT.as_uri()}"}
        ways = [(origin, installer) for origin in origins for installer in ("uv", "pip")]
        for origin, installer in ways if every_way else ways[:1]:
            started, folder = time.monotonic(), Path(scratch, f"{origin} by {installer}")
            folder.mkdir()
            install(origins[origin], installer, folder / "venv")
            use(folder / "venv", folder)
            print(
                f"The {origin} install by {installer} works ({time.monotonic() - started:.0f} s).", flush=True
            )


if __name__ == "__main__":
    main()
