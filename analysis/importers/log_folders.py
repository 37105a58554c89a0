"""Reads a run's folder of TensorBoard event files, or of Lightning's `metrics.csv` and `hparams.yaml`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from analysis.errors import AnalysisError
from analysis.importers.histories import read_table
from analysis.importers.imported_run import ImportedRun, merged_by_step, run_from_file
from analysis.importers.tensorboard_log import first_tag, is_event_file, read_events
from analysis.runs.run import Row, last_values

METRICS, HYPERPARAMETERS = "metrics.csv", "hparams.yaml"
_SPLITS = ("train", "validation", "eval")  # Keras and Flax give each a folder inside the run's.
_TIME = re.compile(r"\d{10}\.\d+")
_MAX_YAML_BYTES = 2**22


def run_folder(file: Path) -> Path | None:
    """Find the folder of the run that this file is part of. None if it is no such file."""
    folder = file.parent
    if is_event_file(file):
        is_split = folder.name in _SPLITS and (folder.parent / "train").is_dir()
        return folder.parent if is_split or _holds_hparams(folder) or _series_name(file) else folder
    is_lightning = (folder / HYPERPARAMETERS).exists() or re.fullmatch(r"version_\d+", folder.name)
    return folder if file.name == METRICS and is_lightning else None


def _is_inside_a_run(folder: Path) -> bool:
    return any(map(is_event_file, folder.parent.iterdir()))


def _holds_hparams(folder: Path) -> bool:
    """Whether PyTorch's `add_hparams` made this folder for the run above. Several of them are trials."""
    if not _TIME.fullmatch(folder.name):
        return False
    return (
        _is_inside_a_run(folder) and sum(bool(_TIME.fullmatch(f.name)) for f in folder.parent.iterdir()) == 1
    )


def _series_name(file: Path) -> str | None:
    """Name a line of PyTorch's `add_scalars`, which logs "loss" in the run's loss_train/ and loss_val/."""
    if "_" not in file.parent.name or not _is_inside_a_run(file.parent) or not (tag := first_tag(file)):
        return None
    series = file.parent.name.removeprefix(f"{tag.replace('/', '_')}_")
    return None if series == file.parent.name else series


def read_log_folder(folder: Path, files: list[Path]) -> ImportedRun:
    histories, config, summary = list[list[Row]](), dict[str, Any](), dict[str, Any]()
    for parent in sorted({file.parent for file in files}):
        events = [file for file in files if file.parent == parent and is_event_file(file)]
        if parent == folder or _TIME.fullmatch(parent.name):
            rows, settings = read_events(events)
        elif series := next(filter(None, map(_series_name, events)), None):
            rows, settings = read_events(events, suffix=f"/{series}")
        else:
            rows, settings = read_events(events, prefix=f"{parent.name}/")
        if parent != folder and _TIME.fullmatch(parent.name):  # These are results, though logged at step 0.
            summary = {name: value for name, value in last_values(rows).items() if not name.startswith("_")}
        else:
            histories.append(rows)
        config |= settings
    if folder / METRICS in files:
        histories += [run.rows for run in read_table(folder / METRICS)]
    run = run_from_file(folder / METRICS, merged_by_step(*histories))
    run.config = _read_hyperparameters(folder / HYPERPARAMETERS) or config
    run.summary = summary
    return run


class _Loader(yaml.SafeLoader):
    """Reads the Python objects that Lightning dumps as their plain contents, and runs nothing."""

    def construct_untagged(self, suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or suffix.partition(":")[2]


_Loader.add_multi_constructor("", _Loader.construct_untagged)


def _read_hyperparameters(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise AnalysisError(f"{path} is over 4 MiB, so it holds more than settings. Move it away.")
    try:
        config = yaml.load(path.read_bytes(), _Loader) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise AnalysisError(
            f"Cannot read {path}: {' '.join(str(error).split())}. Fix or remove it."
        ) from error
    if not isinstance(config, dict):
        raise AnalysisError(f"{path} must map names to values. Fix or remove it.")
    return _plain(config, path, iter(range(_MAX_YAML_BYTES // 16)))


def _plain(value: Any, path: Path, budget: Iterator[int]) -> Any:
    """Make JSON of a YAML value. Its aliases could make that endless, so each value uses up some `budget`."""
    if next(budget, None) is None:
        raise AnalysisError(f"{path} has too many values to be settings. Move it away.")
    if isinstance(value, dict):
        return {str(key): _plain(item, path, budget) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, path, budget) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
