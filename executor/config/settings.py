"""Loads settings from flags, then STEPWELL_* variables, then the nearest stepwell.toml."""

import dataclasses
import json
import math
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from executor.config.overrides import override
from executor.config.regions import Region, check_dollars, check_prices
from executor.declare.resources import Resources, check_region, to_bytes
from executor.errors import UsageError
from executor.store.files import local_path
from stepwell_common.text import suggest

FILE_NAME = "stepwell.toml"
HANDED_OVER = "_STEPWELL_SETTINGS"  # Holds the settings of a detached coordinator on a cluster.


@dataclass(frozen=True)
class Chip:
    """One chip's memory and sustained (not peak) training speed. Unset fields keep the built-in figures."""

    memory: int | str | None = None
    bfloat16_tflops: float | None = None
    float32_tflops: float | None = None

    def __post_init__(self) -> None:
        to_bytes(self.memory)
        for name in ("bfloat16_tflops", "float32_tflops"):
            if (speed := getattr(self, name)) is not None and not 0 < speed < math.inf:
                raise UsageError(f"{name} must be more than 0, not {speed}.")


@dataclass(frozen=True)
class Settings:
    store: str = "outputs"
    workers: int | None = None  # Concurrent steps on this machine. By default, set by its CPU count.
    checkpoint_seconds: float = 600
    lease_seconds: float = 60
    grace_seconds: float = 120  # How long a step has to checkpoint after a stop request.
    stall_seconds: float = 3600  # How long a step may go silent once it has reported progress.
    ask_seconds: float = 600  # Ask before a code edit reruns more finished work than this.
    untracked: list[str] = field(default_factory=list)  # Globs of paths and variables that only steer a run.
    wandb_project: str | None = None  # PROJECT or ENTITY/PROJECT. By default, WANDB_PROJECT.

    regions: dict[str, Region] = field(default_factory=dict)
    coordinator: str | None = None  # The region where --detach leaves the coordinator, if not this machine.
    start_seconds: float = 600  # How long a job may take to start before it tries elsewhere.
    cooldown_seconds: float = 120
    max_transfer: int | str | None = None  # Between regions, by one launch. By default 100 GB, and failovers.

    budget: float | None = None  # Dollars that one launch may spend.
    prices: dict[str, float] = field(default_factory=dict)  # For this machine, and where a region has none.
    transfer_price: float | None = None  # Dollars per GB copied into a region.
    accelerator: str | None = None  # This machine's. By default, whatever nvidia-smi shows.
    hardware: dict[str, Chip] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.store.strip():
            raise UsageError("store is empty: name a folder or a bucket.")
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"workers must be 1 or more, not {self.workers}.")
        for name in ("lease_seconds", "stall_seconds", "start_seconds"):
            if not getattr(self, name) > 0:
                raise UsageError(f"{name} must be more than 0.")
        for name in self.regions:
            check_region(name)
        to_bytes(self.max_transfer)
        check_dollars("budget", self.budget)
        check_dollars("transfer_price", self.transfer_price)
        check_prices(self.prices)
        Resources(accelerator=self.accelerator)

    @property
    def token_files(self) -> list[str]:
        return [region.token_file for region in self.regions.values() if region.token_file]


def load_settings(**flags: Any) -> Settings:
    if HANDED_OVER in os.environ:
        return override(Settings(), json.loads(os.environ[HANDED_OVER]))
    files = (folder / FILE_NAME for folder in [Path.cwd(), *Path.cwd().parents])
    file = next(filter(Path.is_file, files), None)
    settings = _from_file(file) if file else Settings()
    for setting in dataclasses.fields(Settings):
        variable = f"STEPWELL_{setting.name.upper()}"
        if os.environ.get(variable):
            settings = _apply(settings, {setting.name: os.environ[variable]}, variable)
    given = {key: value for key, value in flags.items() if value is not None}
    settings = dataclasses.replace(settings, **given)
    if settings.coordinator and settings.coordinator not in settings.regions:
        raise UsageError(f"coordinator must name a region. {suggest(settings.coordinator, settings.regions)}")
    if settings.coordinator and not settings.regions[settings.coordinator].ray:
        raise UsageError("coordinator must name a Ray region. Unset it, and --detach stays on this machine.")
    store = _absolute(Path.cwd(), settings.store)
    regions = {
        name: dataclasses.replace(it, store=it.store or store) for name, it in settings.regions.items()
    }
    return dataclasses.replace(settings, store=store, regions=regions)


def _from_file(file: Path) -> Settings:
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{file} is not valid TOML in UTF-8: {error}") from None
    settings = _apply(Settings(), values, str(file))
    regions = {
        name: dataclasses.replace(
            region,
            store=region.store and _absolute(file.parent, region.store),
            slurm_conf=region.slurm_conf and _absolute(file.parent, region.slurm_conf),
            token_file=region.token_file and _absolute(file.parent, region.token_file),
        )
        for name, region in settings.regions.items()
    }
    return dataclasses.replace(settings, store=_absolute(file.parent, settings.store), regions=regions)


def _absolute(folder: Path, location: str) -> str:
    """Make a local path absolute, relative to `folder`. A URL only loses its trailing slash."""
    if local_path(location) is None:
        return location.rstrip("/")
    return os.path.abspath(folder / os.path.expanduser(location.removeprefix("file://")))


def _apply(settings: Settings, values: dict[str, Any], origin: str) -> Settings:
    try:
        return override(settings, values)
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None
