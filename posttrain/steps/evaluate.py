"""The `evaluate` step."""

from collections.abc import Callable

from executor import Artifact, Context, Estimate, Hardware, Step, step
from posttrain.settings import Compute, Loss, added
from posttrain.steps.inputs import as_list, checked_model, small_files, trained_weights
from posttrain.steps.models import expected_architecture, model_version
from posttrain.steps.tokenize import estimate_stats, expected_sets

_COMPUTE = Compute()


def _estimate(
    hardware: Hardware,
    model: Artifact,
    data: Artifact | list[Artifact],
    run: Artifact | None,
    checkpoint: str | None,
    compute: Compute,
) -> Estimate:
    from posttrain.planning import runtime_estimates

    caches = data if isinstance(data, list) else [data]
    if isinstance(run, Step) and "training" in run.arguments and checkpoint in (None, "best"):
        # Training has scored its own sets.
        caches = [each for each in caches if isinstance(each, Step) and "sets" in each.arguments]
    sets = tuple(each for cache in caches for name, each in expected_sets(cache).items() if name != "train")
    if not sets:
        return estimate_stats()
    return runtime_estimates.scoring(expected_architecture(model), sets, compute, hardware)


def describe_metrics(result: dict) -> str:
    before = result.get("before", {})
    names = sorted(result.keys() - {"before"})
    width = max(map(len, names))

    def cell(value: float | None) -> str:
        return f"{value:>10.4f}" if isinstance(value, float) else f"{'' if value is None else value:>10}"

    rows = (f"{name:<{width}}{cell(before.get(name))}{cell(result[name])}" for name in names)
    return "\n".join([f"{'':<{width}}{'before':>10}{'after':>10}", *rows])


@step(
    version="1",
    warm="posttrain",
    version_for=model_version,
    estimate=_estimate,
    describe=describe_metrics,
)
def evaluate(
    ctx: Context,
    model: Artifact,
    data: Artifact | list[Artifact],
    reference: Artifact | list[Artifact] | None = None,
    run: Artifact | None = None,
    checkpoint: str | None = None,
    beta: float = 0.1,
    compute: Compute = _COMPUTE,
    model_is_reference: bool = False,
    loss: Loss | None = added(None),
    metrics: tuple[Callable, ...] = added(()),
) -> dict:
    """Evaluate `run` on every set in `data` but the training set. `model`'s metrics are under "before".

    `run` is what was trained from `model`: a training step, a PEFT adapter or a Hugging Face folder.
    `checkpoint` names one that it kept. Without `run`, `model` is evaluated and "before" is the reference.
    `loss` defaults to the one that `run` trained, and most need the pairs' `reference_logprobs`. Sets that
    the run has scored are not scored again. The output has each example's values, in `per_example.jsonl`.
    """
    from posttrain.hf import folders
    from posttrain.objectives import per_example, scores
    from posttrain.planning.execution_plan import saved_precision

    caches, references = as_list(data), [each.path for each in as_list(reference)]
    run_folder = small_files(run) if run else None
    loss = loss or scores.trained_loss(run_folder)
    if metrics or loss.has_function:
        import posttrain.nn.devices  # noqa: F401  (configures JAX before a user's function starts it)
    objectives = scores.Objectives(references, beta, loss, metrics)
    tasks = scores.open_tasks([cache.path for cache in caches], objectives, training=False)
    sets = scores.sets_of(tasks)
    trained = folders.trained_folder(run_folder, checkpoint)
    reference_scores = scores.find(references, scores.REFERENCE, sets)

    def score_missing(known: scores.Scores, run: Artifact | None) -> scores.Scores:
        if missing := {name: examples for name, examples in sets.items() if name not in known}:
            from posttrain.train.scoring import score_sets

            weights = trained_weights(run, checkpoint) if run else None
            return known | score_sets(ctx, checked_model(model, caches), weights, missing, compute)
        return known

    def saved_scores(label: str) -> scores.Scores:
        usable = [trained] if trained and saved_precision(trained) == compute.precision else []
        return scores.find(usable, label, sets)

    before = reference_scores
    if trained:
        known = reference_scores if model_is_reference else {}
        before = score_missing(known | saved_scores(scores.BEFORE), None)
    after = score_missing(saved_scores(scores.AFTER), run)
    per_example.write_per_example(ctx.out, tasks, after, per_example.find_decoder(model.url, caches[0].path))
    return {**scores.metrics(tasks, after), "before": scores.metrics(tasks, before)}
