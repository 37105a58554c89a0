"""The steps that train on a model's own answers, and evaluate the result. They can run on several hosts."""

import json
from functools import partial
from typing import TYPE_CHECKING

from executor import Artifact, Context, Estimate, Hardware, step
from posttrain.endpoint.config import Endpoint
from posttrain.settings import Compute, PolicyLoss, Rewards, Rollouts, Training
from posttrain.steps.evaluate import describe_metrics
from posttrain.steps.inputs import as_list, checked_model, continued_folder, small_files, trained_weights
from posttrain.steps.models import expected_architecture
from posttrain.steps.tokenize import estimate_stats, expected_sets

if TYPE_CHECKING:
    from posttrain.train.on_policy_run import OnPolicyRun

_COMPUTE, _LOSS = Compute(), PolicyLoss()


def estimate_training(
    hardware: Hardware,
    model: Artifact,
    data: Artifact,
    training: Training,
    rollouts: Rollouts,
    loss: PolicyLoss,
    compute: Compute,
    **others: object,
) -> Estimate:
    from posttrain.planning.rollout_estimates import RolloutCosts

    teacher = others.get("teacher")
    local = expected_architecture(teacher) if isinstance(teacher, Artifact) else None
    costs = RolloutCosts(expected_architecture(model), local, rollouts, compute, hardware)
    return costs.training(expected_sets(data), training, loss)


@step(version="1", warm="posttrain", estimate=estimate_training)
def train_grpo(
    ctx: Context,
    model: Artifact,
    tokenizer: Artifact,
    data: Artifact,
    training: Training,
    rollouts: Rollouts,
    rewards: Rewards,
    loss: PolicyLoss = _LOSS,
    compute: Compute = _COMPUTE,
    suites: Artifact | None = None,
    continue_from: Artifact | None = None,
    continue_checkpoint: str | None = None,
) -> dict:
    """Sample a group of answers to each prompt, and move towards those with the higher rewards."""
    run = _open_run(ctx, model, tokenizer, [data, suites], rollouts, compute, rewards)
    continues = continued_folder(continue_from, continue_checkpoint)
    return run.train(training, loss, [each.path for each in as_list(suites)], continues)


@step(version="1", warm="posttrain", estimate=estimate_training)
def train_distill(
    ctx: Context,
    model: Artifact,
    tokenizer: Artifact,
    data: Artifact,
    training: Training,
    rollouts: Rollouts,
    teacher: Artifact | Endpoint,
    teacher_tokenizer: Artifact | None = None,
    loss: PolicyLoss = _LOSS,
    compute: Compute = _COMPUTE,
    suites: Artifact | None = None,
    continue_from: Artifact | None = None,
    continue_checkpoint: str | None = None,
) -> dict:
    """Sample answers, and lower their reverse KL to the teacher."""
    run = _open_run(ctx, model, tokenizer, [data, suites], rollouts, compute, teacher, teacher_tokenizer)
    continues = continued_folder(continue_from, continue_checkpoint)
    return run.train(training, loss, [each.path for each in as_list(suites)], continues)


def _estimate_evaluation(
    hardware: Hardware,
    model: Artifact,
    data: Artifact,
    final_data: Artifact | None,
    checkpoint: str | None,
    rollouts: Rollouts,
    feedback: Rewards | Artifact | Endpoint,
    compute: Compute,
) -> Estimate:
    from posttrain.planning.rollout_estimates import RolloutCosts

    caches = [final_data] * 2 + [data] * (checkpoint not in (None, "best"))
    sets = [
        each for cache in caches if cache for name, each in expected_sets(cache).items() if name != "train"
    ]
    if not sets:
        return estimate_stats()
    local = expected_architecture(feedback) if isinstance(feedback, Artifact) else None
    return RolloutCosts(expected_architecture(model), local, rollouts, compute, hardware).evaluation(sets)


@step(version="1", warm="posttrain", estimate=_estimate_evaluation, describe=describe_metrics)
def evaluate_rollouts(
    ctx: Context,
    run: Artifact,
    checkpoint: str | None,
    model: Artifact,
    tokenizer: Artifact,
    data: Artifact,
    final_data: Artifact | None,
    suites: Artifact | None,
    rollouts: Rollouts,
    feedback: Rewards | Artifact | Endpoint,
    teacher_tokenizer: Artifact | None,
    compute: Compute,
    continue_from: Artifact | None,
    continue_checkpoint: str | None,
) -> dict:
    """Report a run's held-out metrics, with those of its starting weights under "before".

    The other arguments must be the run's own, since what it has measured is not measured again.
    """
    from posttrain.hf import folders
    from posttrain.objectives import per_example

    folder = folders.trained_folder(small_files(run), checkpoint)
    assert folder
    saved = folders.read_json(folder / "evaluation.json")
    before, after = [saved["before"]], [saved["after"]]
    if final_data or not saved["after"]:
        from posttrain.rollouts.rewards import TrainerState

        caches, trained = [data, final_data, suites], trained_weights(run, checkpoint)
        again = _open_run(ctx, model, tokenizer, caches, rollouts, compute, feedback, teacher_tokenizer)
        first, last = (TrainerState(*state) for state in saved["states"])
        measure = partial(again.evaluate, batch_size=saved["batch_size"])
        if not saved["after"]:
            after = [measure(trained, data.path, [each.path for each in as_list(suites)], last)]
        if final_data:
            start = continued_folder(continue_from, continue_checkpoint)
            before.append(measure(start, final_data.path, [], first))
            after.append(measure(trained, final_data.path, [], last))
    if ctx.rank == 0:
        rows = (json.dumps(row) + "\n" for each in after for row in each["per_example"])
        (ctx.out / per_example.FILE).write_text("".join(rows))
    return {**_metrics(after), "before": _metrics(before)}


def _metrics(measurements: list[dict]) -> dict[str, float]:
    return {name: value for each in measurements for name, value in each["metrics"].items()}


def _open_run(
    ctx: Context,
    model: Artifact,
    tokenizer: Artifact,
    caches: list[Artifact | None],
    rollouts: Rollouts,
    compute: Compute,
    feedback: Rewards | Artifact | Endpoint,
    teacher_tokenizer: Artifact | None = None,
) -> "OnPolicyRun":
    from posttrain.train.on_policy_run import OnPolicyRun

    given = [cache for cache in caches if cache]
    teacher_tokenizer = teacher_tokenizer or (feedback if isinstance(feedback, Artifact) else None)
    return OnPolicyRun(
        ctx,
        checked_model(model, given),
        tokenizer.path,
        given[0].path,
        rollouts,
        compute,
        checked_model(feedback, []) if isinstance(feedback, Artifact) else feedback,
        teacher_tokenizer.path if teacher_tokenizer else None,
    )
