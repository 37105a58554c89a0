"""The settings of one region, on Ray, Slurm or SkyPilot."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from executor.declare.resources import Resources, to_bytes
from executor.errors import UsageError

# Stepwell sets these options of sbatch from each step's resources, or could not follow a job that had them.
_RESERVED = re.compile(
    r"nodes|ntasks.*|gpus.*|job-name|chdir|output|error|input|export.*|parsable|wrap|array|wait|clusters?"
    r"|signal|test-only|hold"
)


@dataclass(frozen=True)
class SkyPilotSettings:
    infra: str | None = None  # By default, the cheapest of all that SkyPilot has credentials for.
    use_spot: bool = False
    image_id: str | None = None
    disk_size: int | None = None  # In GB.
    resources: dict[str, Any] = field(default_factory=dict)  # Any other fields of a task's `resources`.
    setup: str | None = None  # A shell script. By default, one that installs this machine's libraries.
    python: str | None = None  # The one on the rented machine that has the libraries.
    command: str = "sky"


@dataclass(frozen=True)
class Region:
    ray: str | None = None
    store: str = ""  # By default, the top-level store.
    token_file: str | None = None
    token_env: str | None = None
    accelerators: dict[str, int] = field(default_factory=dict)  # Slices or GPUs that may be added or used.
    prices: dict[str, float] = field(default_factory=dict)  # Dollars per hour for a slice, a GPU or a "cpu".
    disk: int | str | None = None  # The room that a step has on one of its hosts, if known.
    slurm: dict[str, str] | None = None  # Long options of sbatch.
    slurm_conf: str | None = None
    skypilot: SkyPilotSettings | None = None
    max_jobs: int | None = None  # Batch jobs or rented machines, queued or running.
    idle_seconds: float | None = None  # How long one of those waits for another step.

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.ray, self.slurm, self.skypilot)) != 1:
            raise UsageError("A region needs exactly one of ray, slurm and skypilot.")
        if self.ray is not None and not self.ray.startswith(("http://", "https://")):
            raise UsageError(
                f"ray must be the address of Ray's dashboard, such as http://head:8265, not {self.ray}."
            )
        if self.ray and (self.max_jobs, self.idle_seconds) != (None, None):
            raise UsageError("max_jobs and idle_seconds are for Slurm and SkyPilot. Ray has an autoscaler.")
        if self.job_limit < 1 or not 0 <= self.max_idle_seconds < math.inf:
            raise UsageError("max_jobs must be 1 or more, and idle_seconds 0 or more.")
        for name, value in self.sbatch_options.items():
            _check_sbatch_option(name, value)
        check_prices(self.prices)
        to_bytes(self.disk)

    @property
    def job_limit(self) -> int:
        return self.max_jobs if self.max_jobs is not None else 4 if self.skypilot else 32

    @property
    def max_idle_seconds(self) -> float:
        return self.idle_seconds if self.idle_seconds is not None else 120 if self.skypilot else 30

    @property
    def sbatch_options(self) -> dict[str, str]:
        return {name.lstrip("-").replace("_", "-"): value for name, value in (self.slurm or {}).items()}


def _check_sbatch_option(name: str, value: str) -> None:
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise UsageError(f"slurm takes sbatch's long options, such as partition or time, not {name!r}.")
    if _RESERVED.fullmatch(name) or (name == "gres" and "gpu" in value):
        raise UsageError(f"Leave slurm.{name} to Stepwell. Steps ask for GPUs and hosts with Resources(...).")
    if name in ("cpus-per-task", "cpus-per-gpu") and not value.isdecimal():
        raise UsageError(f"slurm.{name} must be a whole number, not {value!r}.")


def check_prices(prices: dict[str, float]) -> None:
    Resources(accelerator=list(prices))
    for name, usd in prices.items():
        check_dollars(f"The price of {name}", usd)


def check_dollars(name: str, usd: object) -> None:
    if usd is not None and not (isinstance(usd, int | float) and 0 <= usd < math.inf):
        raise UsageError(f"{name} must be a number of dollars, 0 or more, not {usd!r}.")
