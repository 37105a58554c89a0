"""The definition of a sweep, independent of its file's format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from analysis.ranking import Rule
from executor.api.session import Pause
from stepwell_common.yaml_file import Entry

MAX_MEMBERS = 100_000

type Point = dict[str, Entry]  # One member's swept values, by dotted key, as they were written.


class Experiment(Protocol):
    def configure(self, point: Point) -> Any:
        """Build a member's config: a dataclass or a dict."""

    def build(self, config: Any, point: Point) -> Any:
        """Build a member's steps. `point` is only for locating an error in the file."""


@dataclass(frozen=True)
class Selection:
    where: Entry
    rule: Rule
    mean_over: tuple[str, ...] | None = None  # By default, the swept keys that are seeds.
    winner_only: tuple[Entry, ...] = ()
    must_be_logged: bool = True  # W&B lets a grid name a metric that nothing logs.


@dataclass(frozen=True)
class Rung:
    """Where groups are scored for halving: a fraction of training, a step, or an iteration.

    Iterations are W&B's unit. They count the times that the metric was logged.
    """

    fraction: float | None = None
    step: int | None = None
    iteration: int | None = None

    def pause(self, metric: str) -> Pause:
        return Pause(metric, self.fraction, self.iteration or self.step)

    def __str__(self) -> str:
        if self.fraction:
            return f"{self.fraction:.0%}"
        return f"step {self.step}" if self.step else f"iteration {self.iteration}"


@dataclass(frozen=True)
class HalvingSpec:
    rule: Rule
    rungs: tuple[Rung, ...] = (Rung(fraction=1 / 4), Rung(fraction=1 / 2))
    keep: float = 1 / 3
    as_wandb: bool = False  # W&B also keeps the run that sets its threshold: 4 of 9, not 3.

    def num_kept(self, groups: int) -> int:
        """Count how many of `groups` continue from a rung."""
        if self.as_wandb:
            return min(groups, int(self.keep * groups) + 1)
        return math.ceil(groups * self.keep - 1e-9)


@dataclass(frozen=True)
class Range:
    """One key's search space: one of `choices`, or else the `quantile` of a number in (0, 1)."""

    where: Entry
    choices: tuple[Entry, ...] = ()
    quantile: Callable[[float], Any] | None = None


@dataclass(frozen=True)
class SearchSpec:
    ranges: dict[str, Range]
    bayesian: bool
    trials: int
    seed: int = 0
    batch: int = 4  # Not the number of workers, which must not change what is tried.
    target: float | None = None  # No more is tried once the metric is this good.

    @property
    def is_adaptive(self) -> bool:
        """Whether later trials depend on the results of earlier ones."""
        return self.bayesian or self.target is not None


@dataclass(frozen=True)
class Sweep:
    """An experiment and the grid `points` to run it at. With a `search`, every trial runs at each."""

    file: Path
    experiment: Experiment
    points: list[Point]
    template: Entry | None = None
    selection: Selection | None = None
    halving: HalvingSpec | None = None
    search: SearchSpec | None = None
    canary: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.file.stem

    @property
    def keys(self) -> list[str]:
        """The keys that are swept."""
        searched = self.search.ranges if self.search else {}
        return list(dict.fromkeys([*searched, *(key for point in self.points for key in point)]))


def check_size(members: int, where: Entry) -> None:
    if members > MAX_MEMBERS:
        size = f"{members:,}" if members < 10**15 else "far more"
        raise where.error(
            f"a sweep is limited to {MAX_MEMBERS:,} members, and this makes {size}. "
            "Shorten an axis, or search over ranges instead."
        )
