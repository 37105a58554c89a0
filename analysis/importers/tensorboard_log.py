"""Reads the scalars and hyperparameters of TensorBoard's event files, through TensorBoard's own loader."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis.errors import AnalysisError, require
from analysis.runs.run import Row

_HEADER, _FOOTER = 12, 4  # Bytes around each record: its length, and two checksums.
_LIGHTNING_PLACEHOLDER = ("hp_metric", -1)
_TRAINER_ARGUMENTS = "args/text_summary"  # Where the Hugging Face Trainer puts its config.


def is_event_file(path: Path) -> bool:
    return ".tfevents." in path.name and not path.name.endswith((".profile-empty", ".gz"))


def read_events(files: list[Path], prefix: str = "", suffix: str = "") -> tuple[list[Row], dict[str, Any]]:
    """Read the files of one folder, in the order they were started. Returns a history and a config."""
    rows: list[Row] = []
    config: dict[str, Any] = {}
    plugins: dict[str, str] = {}  # Only a tag's first value need say what kind it is.
    for event in (event for file in sorted(files) for event in _events(file)):
        if event.HasField("session_log") and event.session_log.status == event.session_log.START:
            rows = [row for row in rows if row["_step"] < event.step]  # A resume, which redoes later steps.
        for value in event.summary.value:
            plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
            if plugin == "hparams":
                config |= _hyperparameters(value.metadata.plugin_data.content)
            elif value.tag == _TRAINER_ARGUMENTS:
                with suppress(ValueError, TypeError, IndexError):
                    config |= json.loads(value.tensor.string_val[0])
            elif (number := _scalar(value, plugin)) is not None:
                if (value.tag, number) == _LIGHTNING_PLACEHOLDER:
                    continue
                if not rows or rows[-1]["_step"] != event.step:
                    rows.append({"_step": event.step, "_timestamp": event.wall_time})
                rows[-1][prefix + value.tag + suffix] = number
    return rows, config


def first_tag(file: Path) -> str | None:
    return next((value.tag for event in _events(file) for value in event.summary.value), None)


def _events(path: Path) -> Iterator[Any]:
    loader = require("tensorboard.backend.event_processing.event_file_loader", "logs")
    parse = require("tensorboard.compat.proto.event_pb2", "logs").Event.FromString
    read = 0
    for record in loader.RawEventFileLoader(str(path)).Load():
        read += _HEADER + len(record) + _FOOTER
        yield parse(record)
    # The loader stops in silence both at a record that is still being written and at a damaged one.
    with path.open("rb") as file:
        file.seek(read)
        header = file.read(_HEADER)
    if len(header) < _HEADER:
        return
    checksum = require("tensorboard.compat.tensorflow_stub.pywrap_tensorflow", "logs").masked_crc32c
    end = read + _HEADER + int.from_bytes(header[:8], "little") + _FOOTER
    if checksum(header[:8]) != int.from_bytes(header[8:], "little") or end <= path.stat().st_size:
        problem = f"is damaged at byte {read:,}" if read else "is not a TensorBoard event file"
        raise AnalysisError(f"{path} {problem}. Copy it again, or leave it out.")


def _scalar(value: Any, plugin: str) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    if plugin == "scalars":
        return float(require("tensorboard.util.tensor_util", "logs").make_ndarray(value.tensor).item())
    return None


def _hyperparameters(content: bytes) -> dict[str, Any]:
    data = require("tensorboard.plugins.hparams.plugin_data_pb2", "logs").HParamsPluginData.FromString(
        content
    )
    given = sorted(data.session_start_info.hparams.items())
    values = {name: getattr(value, kind) for name, value in given if (kind := value.WhichOneof("kind"))}
    return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in values.items()}
