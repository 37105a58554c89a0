"""The steps that score a reference and train. Each can run on several hosts, and resumes."""

from dataclasses import replace

from executor import Artifact, Context, Estimate, Hardware, UsageError, step
from posttrain.settings import Compute, Training
from posttrain.steps.inputs import checked_model
from posttrain.steps.models import expected_dimensions
from posttrain.steps.tokenize import expected_sets

_COMPUTE = Compute()


def _estimate_reference(hardware: Hardware, model: Artifact, data: Artifact, compute: Compute) -> Estimate:
    from posttrain.planning import runtime_estimates

    sets = tuple(expected_sets(data).values())
    return runtime_estimates.scoring(expected_dimensions(model), sets, compute, hardware)


def estimate_training(
    hardware: Hardware,
    model: Artifact,
    data: Artifact,
    training: Training,
    compute: Compute,
    suites: Artifact | None,
) -> Estimate:
    from posttrain.planning import runtime_estimates

    sets = expected_sets(data) | (expected_sets(suites) if suites else {})
    return runtime_estimates.training(expected_dimensions(model), sets, training, compute, hardware)


@step(version="1", estimate=_estimate_reference)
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


@step(version="1", estimate=estimate_training)
def train_dpo(
    ctx: Context,
    model: Artifact,
    data: Artifact,
    stats: Artifact,
    reference: Artifact,
    training: Training,
    beta: float,
    compute: Compute = _COMPUTE,
    model_is_reference: bool = False,
    suites: Artifact | None = None,
) -> dict:
    """Train with DPO against `reference_logprobs`. With `model_is_reference`, step 0 reuses those scores."""
    from posttrain.data.token_cache import TRAIN
    from posttrain.nn.devices import is_low_precision
    from posttrain.objectives import scores
    from posttrain.objectives.losses import Dpo
    from posttrain.planning.schedule import Schedule
    from posttrain.train.trainer import Trainer

    caches, references = [data, suites] if suites else [data], [reference.path]
    tasks = scores.open_tasks([cache.path for cache in caches], references, beta)
    schedule, task = Schedule(training, _size(stats, "pairs")), tasks.pop(TRAIN)
    if model_is_reference and is_low_precision(compute.precision) and isinstance(task.objective, Dpo):
        # Rows of another shape round differently enough to move the first loss off ln 2.
        task = replace(task, objective=replace(task.objective, rescores_first_batch=True))
    known = scores.find(references if model_is_reference else [], scores.REFERENCE, scores.sets_of(tasks))
    return Trainer(ctx, checked_model(model, caches), task, tasks, schedule, compute).run(known)


@step(version="1", estimate=estimate_training)
def train_sft(
    ctx: Context,
    model: Artifact,
    data: Artifact,
    stats: Artifact,
    training: Training,
    compute: Compute = _COMPUTE,
    suites: Artifact | None = None,
) -> dict:
    """Train with cross-entropy on the tokens of each answer."""
    from posttrain.data.token_cache import TRAIN
    from posttrain.objectives import scores
    from posttrain.planning.schedule import Schedule
    from posttrain.train.trainer import Trainer

    schedule = Schedule(training, _size(stats, "examples"))
    caches = [data, suites] if suites else [data]
    tasks = scores.open_tasks([cache.path for cache in caches])
    task = tasks.pop(TRAIN)
    return Trainer(ctx, checked_model(model, caches), task, tasks, schedule, compute).run({})


def _size(stats: Artifact, unit: str) -> int:
    if (size := stats.result["sets"]["train"].get(unit)) is None:
        raise UsageError(f"This step needs data that was tokenized with pairs={unit == 'pairs'}.")
    return size
