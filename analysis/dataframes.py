"""Runs and histories as pandas DataFrames."""

import os
from typing import TYPE_CHECKING, NamedTuple

from analysis.errors import require
from analysis.study.question import read_sources

if TYPE_CHECKING:
    from pandas import DataFrame


class Frames(NamedTuple):
    runs: "DataFrame"
    history: "DataFrame"


def load(*sources: str | os.PathLike[str]) -> Frames:
    """Load every run of these archives, stores and report files as two DataFrames.

    `runs` has a row for each run: id, name, state, group, tags, source, `config.<key>` and each final
    value. `history` has a row for each logged value: run (its row in `runs`), name, metric, step, time
    and value. So a NaN in it was logged as NaN, and what was never logged has no row.
    """
    pandas = require("pandas")
    runs, _ = read_sources(sources)
    fields = ("id", "name", "state", "group", "tags", "source")
    described = [{name: run.get(f"run.{name}") for name in fields} for run in runs]
    table = [
        about | {f"config.{key}": value for key, value in run.config.items()} | run.summary | about
        for about, run in zip(described, runs, strict=True)
    ]
    columns = {"run": "int64", "name": "category", "metric": "category"}
    columns |= dict.fromkeys(("step", "time", "value"), "float64")
    parts = [
        pandas.DataFrame(dict(zip(columns, (row, run.name, metric, c.steps, c.times, c.values), strict=True)))
        for row, run in enumerate(runs)
        for metric, c in run.curves().items()
    ]
    history = pandas.concat(parts, ignore_index=True) if parts else pandas.DataFrame(columns=list(columns))
    return Frames(pandas.DataFrame(table).rename_axis("run"), history.astype(columns))
