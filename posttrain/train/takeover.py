"""Takes over the training of a run that differs only in how it is evaluated, and scores its checkpoints anew.

Training's curves are copied, and so are those of the sets that have not changed. Any other set is scored at
the start, at each kept checkpoint and at the end. A run that had stopped is resumed.
"""

import math
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from executor import Checkpoint, Context, EarlierWork
from posttrain.data import token_cache
from posttrain.objectives import scores
from posttrain.objectives.scores import Scores, Task
from posttrain.planning.schedule import Schedule
from posttrain.train.continuation import Position
from posttrain.train.retention import KeptCheckpoints

type Metrics = dict[str, float]

_EVALUATION = ("eval/", "lm_eval/")
_LOGGED_AGAIN = ("_", "system/", "throughput/steps_per_second")  # by `ctx.log` itself


def trained_on_the_same_tokens(earlier: EarlierWork, order: str, digest: str) -> bool:
    folder = earlier.output.path if earlier.output else earlier.checkpoints[-1][1].path
    if saved := Position.load(folder).order:
        return saved == order
    data = earlier.inputs.get("data")  # Version 0.1.0 saved no position.
    return bool(data and token_cache.open_datasets(data.path)[token_cache.TRAIN].digest == digest)


@dataclass
class Takeover:
    """`score` gives the log-probs of some of the sets under a folder's weights, or for None the model's."""

    ctx: Context
    earlier: EarlierWork
    tasks: dict[str, Task]
    schedule: Schedule
    score: Callable[[Path | None, dict[str, token_cache.TokenDataset]], Scores]
    continues: Path | None

    def run(self, known: Scores) -> bool:
        """Write the output, or the checkpoints to resume from. False if halving needs a lost curve."""
        ctx, sets, saves = self.ctx, scores.sets_of(self.tasks), self._saves()
        last = saves[-1][1]
        start = self._scores(self.continues, scores.find([last.path], scores.BEFORE, sets) | known)
        evaluations = self._unchanged_curves(start, [each.path for _, each in saves])
        if (watched := self.earlier.watched) and watched.startswith(_EVALUATION):
            due = filter(self.schedule.evaluates, range(1, last.step + 1))
            if not all(watched in evaluations[step] for step in due):
                print(f"Training again, since halving needs the curve of {watched}.")
                return False

        found = {0: start}
        for label, each in saves:
            if each.step not in found and (label or self.earlier.output):  # Others hold no model to score.
                found[each.step] = self._scores(each.path, scores.find([each.path], scores.AFTER, sets))
        for step, logprobs in found.items():
            if self.schedule.evaluates(step) or not watched:  # Halving compares runs at the same steps.
                evaluations[step] = scores.metrics(self.tasks, logprobs)

        def write(saved: Checkpoint, folder: Path) -> None:
            if ctx.rank == 0:
                _copy_without_scores(saved.path, folder)
                scores.save_all(folder, scores.BEFORE, sets, {} if self.continues else start)
                scores.save_all(folder, scores.AFTER, sets, found.get(saved.step, {}))

        rows = self._rows(evaluations)
        for label, each in saves:
            while rows and rows[-1][0] <= each.step:
                step, row = rows.pop()
                ctx.log(row, step=step)
            if each is last:
                ctx.progress(last.step, self.schedule.steps)
            if self.earlier.output:
                write(each, ctx.out / "checkpoints" / label if label else ctx.out)
            else:
                with ctx.checkpoint(each.step, keep=label) as folder:
                    write(each, folder)
        print(f"Took over {last.step} steps of training from a run that differs only in its evaluation.")
        return True

    def _saves(self) -> list[tuple[str | None, Checkpoint]]:
        """List the earlier run's weights in order of step: its kept checkpoints by label, then its last."""
        if self.earlier.output is None:
            return list(self.earlier.checkpoints)
        out = self.earlier.output.path
        kept = []
        for folder in out.glob("checkpoints/*"):
            step = (
                KeptCheckpoints.load(folder).best_step
                if folder.name == "best"
                else folder.name.removeprefix("step-")
            )
            kept.append((folder.name, Checkpoint(int(step or 0), folder)))
        return [*sorted(kept, key=lambda each: each[1].step), (None, Checkpoint(self.schedule.steps, out))]

    def _scores(self, folder: Path | None, known: Scores) -> Scores:
        missing = {name: task.examples for name, task in self.tasks.items() if name not in known}
        return known | (self.score(folder, missing) if missing else {})

    def _unchanged_curves(self, start: Scores, folders: list[Path]) -> dict[int, Metrics]:
        """Return the earlier values of each set that has the same tokens, name and starting values."""
        sets = scores.sets_of(self.tasks)
        scored = scores.find(folders, scores.BEFORE, sets) | scores.find(folders, scores.AFTER, sets)
        # A user's metric may have changed and kept its name.
        tasks = {name: _without_user_metrics(task) for name, task in self.tasks.items()}
        now = scores.metrics(tasks, {name: start[name] for name in scored})
        then = {
            name: value for row in self.earlier.history if row["_step"] == 0 for name, value in row.items()
        }
        changed = {
            name.rpartition("/")[0]
            for name, value in now.items()
            if not (
                math.isnan(value) or math.isclose(value, then.get(name, math.nan), rel_tol=1e-4, abs_tol=1e-4)
            )
        }
        if any(examples.text_bytes and name not in scored for name, examples in sets.items()):
            changed.add("lm_eval")  # The averages over suites.
        same = {name for name in now if name.rpartition("/")[0] not in changed}
        curves = defaultdict[int, Metrics](dict)
        for row in self.earlier.history:
            if self.schedule.evaluates(row["_step"]):
                curves[row["_step"]] |= {name: row[name] for name in row if name in same}
        return curves

    def _rows(self, evaluations: dict[int, Metrics]) -> list[tuple[int, Metrics]]:
        """Return the rows to log, last first."""
        skipped = _EVALUATION + _LOGGED_AGAIN
        rows = [
            (row["_step"], {name: value for name, value in row.items() if not name.startswith(skipped)})
            for row in self.earlier.history
        ]
        return sorted((each for each in [*rows, *evaluations.items()] if each[1]), key=lambda each: each[0])[
            ::-1
        ]


def _without_user_metrics(task: Task) -> Task:
    return replace(task, objective=replace(task.objective, user_metrics=()))  # type: ignore[type-var]


def _copy_without_scores(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in filter(Path.is_file, source.iterdir()):
        shutil.copyfile(file, target / file.name)
