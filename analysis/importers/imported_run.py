"""A run that was read from one or more files, and is not yet in an archive."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from analysis.archive.writer import digest, slug
from analysis.runs.run import Row, Run, flatten, flatten_metrics, last_values

GENERIC_NAMES = ("history", "wandb-history", "trainer_state", "metrics", "log")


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
    is_segment: bool = False  # it holds one stretch of the run, and a resume starts another file

    def merged_with(self, later: "ImportedRun") -> "ImportedRun":
        """Merge two files' versions of the same run."""
        if self.from_chart:
            return replace(later, rows=merged_by_step(self.rows, later.rows))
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
        return {"id": self.id, "name": self.name, "state": self.state, "history_rows": len(self.rows)}

    def as_run(self, source: str) -> Run:
        rows = [flatten_metrics(row) for row in self.rows]
        summary = last_values(rows) | flatten_metrics(self.summary)
        config = flatten(self.config)
        return Run(self.id, self.name, self.state, config, summary, self.metadata, source, rows=rows.copy)


def run_from_file(path: Path, rows: list[Row], part: str | None = None) -> ImportedRun:
    """Make a run from a file that gives no name, id or state. Its id is derived from the path."""
    stem = Path(path.name.removesuffix(".gz")).stem
    folder = path.parent.parent if re.fullmatch(r"checkpoint-\d+", path.parent.name) else path.parent
    name = part or (folder.name if stem.lower() in GENERIC_NAMES else stem)
    run_id = f"{slug(name)}-{digest(f'{folder / path.name}/{part}')}"
    return ImportedRun(run_id, name, rows, metadata={"state_assumed": True})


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
