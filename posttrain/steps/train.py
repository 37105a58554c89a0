"""The steps that score a reference and train. Each can run on several hosts, and resumes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from executor import Artifact, Context, Estimate, Hardware, Step, UsageError, step
from posttrain.settings import Compute, Loss, Training, added
from posttrain.steps.inputs import check_can_stop, checked_model, continued_folder
from posttrain.steps.models import expected_architecture, model_version
from posttrain.steps.tokenize import expected_sets

if TYPE_CHECKING:
    from posttrain.objectives.scores import Objectives

_COMPUTE = Compute()


def _estimate_reference(hardware: Hardware, model: Artifact, data: Artifact, compute: Compute) -> Estimate:
    from posttrain.planning import runtime_estimates

    architecture, sets = expected_architecture(model), tuple(expected_sets(data).values())
    return runtime_estimates.scoring(architecture, sets, compute, hardware)


def _evaluation_only(arguments: Mapping[str, Any]) -> list[str]:
    """Name what cannot change the weights. The step itself checks that the training tokens are the same."""
    best_by = arguments["training"].keep_best or ""
    paths = ["metrics", "stats", "reference.data"]
    if not best_by.startswith("eval/"):
        paths += [
            "data.version",
            "data.reading.one_pass",  # It is on if any set has a chat of several answers.
            "data.validation.*",
            "data.holdout.drop_duplicates",
            "data.holdout.drop_seen_prompts",
        ]
    if not best_by.startswith("lm_eval/"):
        paths.append("suites")
    if isinstance(run := arguments["continue_from"], Step) and run.function in (train_dpo, train_sft):
        theirs = _evaluation_only(run.arguments)  # Its tokens are not checked, so how they were read counts.
        paths += [f"continue_from.{path}" for path in theirs if not path.endswith(("version", "one_pass"))]
    return paths if best_by else [*paths, "training.eval_every"]


def _curve_inputs(arguments: Mapping[str, Any], metric: str) -> list[str]:
    """Name the changes after which a metric's curve cannot be copied, so that halving must train again."""
    paths = _evaluation_only(arguments)
    if metric.startswith("lm_eval/"):
        return ["suites", "training.eval_every"]
    if not metric.startswith("eval/"):
        return []
    if arguments["metrics"]:  # It may be the user's own, and those are never copied.
        return paths
    return [path for path in paths if path.startswith(("data.validation", "data.holdout", "training."))]


def estimate_training(
    hardware: Hardware,
    model: Artifact,
    data: Artifact,
    training: Training,
    compute: Compute,
    suites: Artifact | None,
) -> Estimate:
    from posttrain.planning import runtime_estimates

    architecture = expected_architecture(model)
    sets = expected_sets(data) | (expected_sets(suites) if suites else {})
    return runtime_estimates.training(architecture, sets, training, compute, hardware)


@step(version="1", warm="posttrain", version_for=model_version, estimate=_estimate_reference)
def reference_logprobs(ctx: Context, model: Artifact, data: Artifact, compute: Compute = _COMPUTE) -> dict:
    """Compute the log-prob of every answer in `data`, once for all runs on this model and data."""
    from posttrain.data import token_cache
    from posttrain.objectives import scores
    from posttrain.train.scoring import score_sets

    sets = token_cache.open_datasets(data.path)
    found = score_sets(ctx, checked_model(model, [data]), None, sets, compute, resumable=True)
    if ctx.rank == 0:
        scores.save_all(ctx.out, scores.REFERENCE, sets, found)
    return {"scored": {name: len(examples) for name, examples in sets.items()}}


_trains_on_a_dataset = step(
    version="1",
    warm="posttrain",
    version_for=model_version,
    estimate=estimate_training,
    incidental=_evaluation_only,
    curve_inputs=_curve_inputs,
)


@_trains_on_a_dataset
def train_dpo(
    ctx: Context,
    model: Artifact,
    data: Artifact,
    stats: Artifact,
    reference: Artifact | None,
    training: Training,
    beta: float,
    compute: Compute = _COMPUTE,
    model_is_reference: bool = False,
    suites: Artifact | None = None,
    loss: Loss | None = added(None),
    metrics: tuple[Callable, ...] = added(()),
    continue_from: Artifact | None = added(None),
    continue_checkpoint: str | None = added(None),
) -> dict:
    """Train on preference pairs, with DPO or another `loss`, against `reference_logprobs` if it needs them.

    With `model_is_reference`, step 0 reuses those scores.
    """
    from posttrain.objectives import scores

    objectives = scores.Objectives([reference.path] if reference else [], beta, loss or Loss(), metrics)
    if loss and ctx.rank == 0:
        scores.save_loss(ctx.out, loss)
    size, continues = _size(stats, "pairs"), continued_folder(continue_from, continue_checkpoint)
    return _train(
        ctx, model, [data, suites], size, objectives, training, compute, continues, model_is_reference
    )


@_trains_on_a_dataset
def train_sft(
    ctx: Context,
    model: Artifact,
    data: Artifact,
    stats: Artifact,
    training: Training,
    compute: Compute = _COMPUTE,
    suites: Artifact | None = None,
    metrics: tuple[Callable, ...] = added(()),
    continue_from: Artifact | None = added(None),
    continue_checkpoint: str | None = added(None),
) -> dict:
    """Train with cross-entropy on the tokens of each answer."""
    from posttrain.objectives import scores

    objectives = scores.Objectives(metrics=metrics)
    size, continues = _size(stats, "examples"), continued_folder(continue_from, continue_checkpoint)
    return _train(ctx, model, [data, suites], size, objectives, training, compute, continues)


def _train(
    ctx: Context,
    model: Artifact,
    data: list[Artifact | None],
    size: int,
    objectives: "Objectives",
    training: Training,
    compute: Compute,
    continues: Path | None,
    model_is_reference: bool = False,
) -> dict:
    from posttrain.data.token_cache import TRAIN
    from posttrain.nn.devices import is_low_precision
    from posttrain.objectives import scores
    from posttrain.objectives.losses import Preference
    from posttrain.planning.schedule import Schedule
    from posttrain.train.batches import DatasetBatches
    from posttrain.train.continuation import Position
    from posttrain.train.evaluation import Validation
    from posttrain.train.scoring import score_sets
    from posttrain.train.takeover import Takeover, trained_on_the_same_tokens
    from posttrain.train.trainer import Trainer

    caches = [cache for cache in data if cache]
    tasks = scores.open_tasks([cache.path for cache in caches], objectives)
    task, known = tasks.pop(TRAIN), {}
    if model_is_reference and not continues:
        known = scores.find(objectives.references, scores.REFERENCE, scores.sets_of(tasks))
        if is_low_precision(compute.precision) and isinstance(task.objective, Preference):
            # Rows of another shape round differently enough to move the first loss off ln 2.
            task = replace(task, objective=replace(task.objective, rescores_first_batch=True))
    folder, order = checked_model(model, caches), f"{task.examples.digest} {training.data_seed}"
    start = Position.load(continues).on_model(folder).in_order(order)
    schedule = Schedule(training, size, start.examples)
    source, validation = DatasetBatches(task, schedule), Validation(tasks, known, not continues)
    check_can_stop(folder, caches[0], training)
    if (earlier := ctx.earlier) and trained_on_the_same_tokens(earlier, start.order, task.examples.digest):
        score = functools.partial(score_sets, ctx, folder, compute=compute)
        if Takeover(ctx, earlier, tasks, schedule, score, continues).run(known) and earlier.output:
            return earlier.output.result
    return Trainer(ctx, folder, source, validation, schedule, compute, start, continues).run()


def _size(stats: Artifact, unit: str) -> int:
    if (size := stats.result["sets"]["train"].get(unit)) is None:
        raise UsageError(f"This step needs data that was tokenized with pairs={unit == 'pairs'}.")
    return size
