"""Joins the runs of a store that are one training, evaluated more than once.

A store publishes a run for each set of steps, so scoring a finished model on more data makes a second one.
It is the same run if it contradicts nothing in the first. Another checkpoint or threshold changes a result,
and stays a run of its own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from analysis.runs.config import canonical, versions
from analysis.runs.examples import FIELDS
from analysis.runs.metric_names import is_timing_or_system
from analysis.runs.run import Row, Run

_MEAN_OF_SUITES = "lm_eval/macro_"  # A further suite changes these. Any other name, as macro_f1, is a result.


def join_evaluations(runs: Sequence[Run]) -> list[Run]:
    """Fold each further evaluation into its run, which keeps its own name, config and values."""
    code = {run: canonical(versions(run)) for run in runs}
    shared_by = Counter(code.values())

    def precedence(run: Run) -> tuple[bool, int, str, int]:
        # The one that is most like the other runs comes first, so that it stays with its other seeds.
        created = str(run.metadata.get("created_at"))
        return not run.metadata.get("group"), -shared_by[code[run]], created, len(run.summary)

    joined = {run: run for run in runs}
    trainings: dict[str, list[Run]] = {}
    for run in sorted((run for run in runs if run.finished and run.training), key=precedence):
        earlier = trainings.setdefault(run.training, [])
        if first := next((other for other in earlier if _adds_to(run, other, joined[other])), None):
            joined[first] = _with_evaluation(joined[first], joined.pop(run))
        else:
            earlier.append(run)
    return list(joined.values())


def _adds_to(run: Run, first: Run, so_far: Run) -> bool:
    if (
        (group := run.metadata.get("group"))
        and group == first.metadata.get("group")
        and run.name != first.name
    ):
        return False  # A sweep compares these two.
    ours = _results(run)
    if ours.keys() == _results(first).keys() and run.config != first.config:
        return False  # Two settings that happen to score alike.
    shared = (name for name in ours.keys() & so_far.summary.keys() if _MEAN_OF_SUITES not in name)
    return all(str(ours[name]) == str(so_far.summary[name]) for name in shared)


def _results(run: Run) -> Row:
    return {k: v for k, v in run.summary.items() if not k.startswith("_") and not is_timing_or_system(k)}


def _with_evaluation(run: Run, more: Run) -> Run:
    new = more.summary.keys() - run.summary.keys()
    others = [
        *run.metadata.get("also_evaluated_as", []),
        {"id": more.id, "name": more.name, "folder": more.folder},
    ]
    return replace(
        run,
        summary=more.summary | run.summary,
        metadata=run.metadata | {"also_evaluated_as": others},
        rows=partial(_rows, run, more, new),
        examples=partial(_examples, run, more) if more.has_examples else run.examples,
    )


def _rows(run: Run, more: Run, new: set[str]) -> Iterator[Row]:
    yield from run.rows()
    for row in more.rows():
        if not new.isdisjoint(row):
            yield {name: value for name, value in row.items() if name in new or name.startswith("_")}


def _examples(run: Run, more: Run) -> Iterator[Row]:
    known: set[str] = set()
    for row in run.examples():
        known.update(row)
        yield row
    known -= set(FIELDS)
    yield from ({name: value for name, value in row.items() if name not in known} for row in more.examples())
