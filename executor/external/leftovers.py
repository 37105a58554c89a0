"""Move to the output what a program has left in folders that are about to be deleted."""

import fnmatch
import os
import shutil
from pathlib import Path

from executor.store.files import entries_in

# The client's own notes. They differ from run to run, and may hold the program's secret arguments.
_WANDB_NOTES = (
    *("wandb-*.json", "config.yaml", "output.log", "requirements.txt", "conda-environment.yaml"),
    *("diff*.patch", "upstream_diff*.patch", "code/*"),
)


def keep_leftovers(out: Path, checkpoints: Path, wandb_runs: Path, staging: Path, keep_in: Path) -> bool:
    """Keep the files in `checkpoints`, and the W&B files, in `keep_in`. Returns whether there were any.

    `staging` is beside `out`. Its `wandb` folder already has the artifacts, which the W&B hook has copied.
    """
    for run in sorted(wandb_runs.glob("offline-run-*/files")):
        for name, entry in entries_in(run, follow_links=False):
            real = Path(os.path.realpath(entry))  # `wandb.save` makes links.
            is_kept = any(real.is_relative_to(folder.resolve()) for folder in (out, checkpoints))
            if real.is_file() and not is_kept and not any(fnmatch.fnmatch(name, it) for it in _WANDB_NOTES):
                (target := staging / "wandb" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(real, _unused(target))
    _prepare_links(checkpoints)
    folders = {"checkpoints": checkpoints, "wandb": staging / "wandb"}
    filled = {name: folder for name, folder in folders.items() if any(entries_in(folder, follow_links=False))}
    for name, folder in filled.items():
        keep_in.mkdir(exist_ok=True)
        folder.rename(_unused(keep_in / name))
    return bool(filled)


def _prepare_links(folder: Path) -> None:
    """Make links survive a move. One to a checkpoint that was reported, such as `latest`, leads nowhere."""
    links = [Path(entry) for _, entry in entries_in(folder, follow_links=False) if entry.is_symlink()]
    for link, target in [(link, Path(os.path.realpath(link))) for link in links]:
        link.unlink()
        if target.exists():
            is_inside = target.is_relative_to(folder.resolve())
            link.symlink_to(os.path.relpath(target, link.parent.resolve()) if is_inside else target)


def _unused(path: Path) -> Path:
    return _unused(path.with_name(f"_{path.name}")) if os.path.lexists(path) else path
