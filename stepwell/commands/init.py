"""`stepwell init`: copy the project in `starter/`, which runs as it is on the base install."""

import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from executor import UsageError
from stepwell_common.text import printable

_STARTER = Path(__file__).parents[1] / "starter"
_RENAMED = {"gitignore": ".gitignore"}  # Under its own name, git and build tools would obey it.
_OPTIONAL = {"README.md", ".gitignore"}  # The project runs with any version of these.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new folder, or one of your own")


def run(args: Namespace) -> int:
    folder = args.folder
    files = {_RENAMED.get(f.name, f.name): f.read_bytes() for f in sorted(_STARTER.iterdir()) if f.is_file()}
    try:
        kept = _copy(files, folder)
    except OSError as error:
        raise UsageError(f"Cannot start a project in {folder}: {error}. Name another folder.") from None
    print(printable(f"Started a project in {folder}."))
    if kept:
        print(f"Kept your {' and '.join(kept)}.")
    print("Next:\n", *(f"  {printable(line)}" for line in _next_steps(folder)), sep="\n")
    if (folder / "executor.py").exists() or (folder / "executor/__init__.py").exists():
        print("note: your executor hides Stepwell's from scripts beside it. Rename it.", file=sys.stderr)
    return 0


def _copy(files: dict[str, bytes], folder: Path) -> list[str]:
    """Write the files that are missing, or none if one of the user's is in the way. Returns those kept."""
    present = [name for name in files if os.path.lexists(folder / name)]
    theirs = [n for n in present if not ((folder / n).is_file() and (folder / n).read_bytes() == files[n])]
    if in_the_way := [name for name in theirs if name not in _OPTIONAL]:
        raise UsageError(
            f"{folder} has its own {', '.join(in_the_way)}, so nothing was written. Name another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name in files.keys() - present:
        with open(folder / name, "xb") as file:
            file.write(files[name])
    return theirs


def _next_steps(folder: Path) -> list[str]:
    """The commands to try next, spelt to use this environment whether or not it is activated."""

    def is_ours(program: str) -> bool:
        return os.path.dirname(shutil.which(program) or "") == os.path.dirname(sys.executable)

    python = "python" if is_ours("python") else shlex.quote(sys.executable)
    stepwell = "stepwell" if is_ours("stepwell") else f"{python} -m stepwell"
    return [
        *([] if folder.samefile(".") else [f"cd {shlex.quote(str(folder))}"]),
        f"{python} experiment.py",
        f"{stepwell} sweep sweep.yaml",
        f"{stepwell} report outputs --by lr",
    ]
