"""A run that was read from one or more files, and is not yet in an archive."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from analysis.archive.writer import digest, slug
from analysis.runs.run import Row, Run, flatten, flatten_metrics, last_values

GENERIC_NAMES = ("history", "wandb-history", "trainer_state", "trainer_log", "metrics", "log")


@dataclass
class ImportedRun:
    id: str
    name: str
    rows: list[Row]
    state: str = "finished"
    config: dict[str, Any] = field(default_factory=dict)
    summary: Row = field(default_factory=dict)
    system: list[Row] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    from_chart: bool = False  # it holds some of the run's metrics, and other charts may hold the rest
    from_table: bool = False  # it holds a config and final values, and charts may hold the curves
    is_segment: bool = False  # it holds one stretch of the run, and a resume starts another file
    note: str = ""  # what had to be assumed, for the user to check

    @property
    def known_state(self) -> str:
        return "unknown" if self.metadata.get("state_assumed") else self.state

    def merged_with(self, later: "ImportedRun") -> "ImportedRun":
        """Merge two files' versions of the same run."""
        if later.from_chart or later.from_table:
            described = self if self.from_table and not later.from_table else later
            return replace(
                described, rows=merged_by_step(self.rows, later.rows), note=later.note or self.note
            )
        if self.is_segment and self.metadata.get("created_at") != later.metadata.get("created_at"):
            return replace(
                later,
                rows=self.rows + later.rows,
                system=self.system + later.system,
                config=self.config | later.config,
                summary=self.summary | later.summary,
            )
        return max(later, self, key=lambda run: len(run.rows))

    def as_dict(self) -> dict[str, Any]:
        return {"id": self.id, "name": self.name, "state": self.known_state, "history_rows": len(self.rows)}

    def as_run(self, source: str) -> Run:
        rows = [flatten_metrics(row) for row in self.rows]
        summary = last_values(rows) | flatten_metrics(self.summary)
        config = flatten(self.config)
        return Run(self.id, self.name, self.state, config, summary, self.metadata, source, rows=rows.copy)


def run_from_file(path: Path, rows: list[Row], part: str | None = None) -> ImportedRun:
    """Make a run from a file that gives no name, id or state. Its id is derived from the path."""
    stem = Path(path.name.removesuffix(".gz")).stem
    folder = output_folder(path)
    name = part or (folder.name if stem.lower() in GENERIC_NAMES else stem)
    run_id = f"{slug(name)}-{digest(f'{folder / path.name}/{part}')}"
    return ImportedRun(run_id, name, rows, metadata={"state_assumed": True})


def output_folder(file: Path) -> Path:
    return file.parent.parent if re.fullmatch(r"checkpoint-\d+", file.parent.name) else file.parent


def chart_run_id(name: str, occurrence: int = 0) -> str:
    """Make an id from a run's name, which is all that W&B's exports of charts and tables have in common."""
    label = name.removeprefix("Group: ") + (f" ({occurrence + 1})" if occurrence else "")
    return f"{slug(label)}-{digest(f'{name}/{occurrence}')}"


def merged_by_step(*histories: list[Row]) -> list[Row]:
    merged: dict[tuple[Any, Any], Row] = {}
    for history in histories:
        for row in history:
            # Without steps, only rows that were logged at the same moment belong together.
            place = (
                row.get("_step", -1),
                0 if "_step" in row else row.get("_runtime", row.get("_timestamp", 0)),
            )
            merged.setdefault(place, {}).update(row)
    return [merged[place] for place in sorted(merged)]
