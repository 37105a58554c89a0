"""The built-in steps. Each imports what it needs when it runs, so that building a graph stays light.

Their code is not hashed. Raise a step's `version` whenever a change alters its output by more than rounding,
and give a new argument a place in a dataclass, with `setting(omit_at=...)`, so that old results stay valid.
"""

import tempfile
from pathlib import Path

from executor import Artifact, Context, Source, step
from posttrain.config import Compute, Holdout, Training

_HOLDOUT, _COMPUTE = Holdout(), Compute()


@step(version="1")
def tokenize(
    ctx: Context,
    tokenizer: Artifact,
    train: Artifact,
    validation: dict[str, Artifact] | None = None,
    holdout: Holdout = _HOLDOUT,
    max_length: int = 512,
    chat_template: str | None = None,
    smoke: bool = False,
) -> dict:
    """Makes the token cache. Without `validation`, the set `val` is split off `train`."""
    from posttrain import folders
    from posttrain.data.build import build_cache
    from posttrain.data.chat import Chat

    chat = Chat(folders.tokenizer_folder(tokenizer.path), chat_template)
    named = {name: _files(data) for name, data in (validation or {}).items()}
    return build_cache(ctx.out, chat, _files(train), named, holdout, max_length, smoke)


@step(version="1")
def cache_stats(ctx: Context, data: Artifact) -> dict:
    """Counts the pairs and tokens of each set, and gives percentiles of their length."""
    from posttrain.data import cache

    return {"sets": {name: cache.describe(examples) for name, examples in cache.open_sets(data.path).items()}}


@step(version="1")
def reference_logprobs(ctx: Context, model: Artifact, data: Artifact, compute: Compute = _COMPUTE) -> dict:
    """Scores both sides of every training and validation pair, once for all runs on this model and data."""
    from posttrain import scores
    from posttrain.compute.scoring import score_sets
    from posttrain.data import cache

    sets = cache.open_sets(data.path)
    found = score_sets(ctx, _checked(model, data), sets, compute, resumable=True)
    if ctx.rank == 0:
        scores.save_all(ctx.out, scores.REFERENCE, sets, found)
    return {"scored_pairs": sum(map(len, sets.values()))}


@step(version="1")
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
) -> dict:
    """Trains against the output of `reference_logprobs`. With `model_is_reference`, that is step 0's too."""
    from posttrain import scores
    from posttrain.compute.loop import Task, train
    from posttrain.data import cache
    from posttrain.objectives import Dpo
    from posttrain.schedule import Schedule

    sets = cache.open_sets(data.path)
    logprobs = scores.load_all(reference.path, scores.REFERENCE, sets)
    tasks = {name: Task(examples, Dpo(logprobs[name], beta)) for name, examples in sets.items()}
    task = tasks.pop(cache.TRAIN)
    schedule = Schedule(training, stats.result["sets"][cache.TRAIN]["pairs"])
    before = {name: logprobs[name] for name in tasks} if model_is_reference else None
    return train(ctx, _checked(model, data), task, tasks, schedule, compute, before)


def _before_and_after(result: dict) -> str:
    before = result["before"]
    width = max(map(len, before))

    def cell(value: float) -> str:
        return f"{value:>10}" if isinstance(value, int) else f"{value:>10.4f}"

    rows = (f"{name:<{width}}{cell(before[name])}{cell(result[name])}" for name in sorted(before))
    return "\n".join([f"{'':<{width}}{'before':>10}{'after':>10}", *rows])


@step(version="1", describe=_before_and_after)
def evaluate(
    ctx: Context,
    model: Artifact,
    data: Artifact,
    reference: Artifact,
    run: Artifact | None = None,
    beta: float = 0.1,
    compute: Compute = _COMPUTE,
) -> dict:
    """The metrics of `run`, which started from `model`, on the validation sets of `data`.

    Those of `model` are under "before". Without `run`, `model` is evaluated and "before" is the reference.
    Sets that the run has scored itself are not scored again.
    """
    from posttrain import folders, scores
    from posttrain.data import cache
    from posttrain.objectives import Dpo

    sets = cache.open_sets(data.path)
    del sets[cache.TRAIN]
    logprobs = scores.load_all(reference.path, scores.REFERENCE, sets)

    def scored(label: str) -> dict:
        found = scores.find(run.path, label, sets) if run else {}
        if missing := {name: examples for name, examples in sets.items() if name not in found}:
            from posttrain.compute.scoring import score_sets

            folder = _checked(model, data)
            with tempfile.TemporaryDirectory() as scratch:
                if run and label == scores.AFTER:
                    folders.write_merged(Path(scratch), folder, run.path)
                    folder = Path(scratch)
                found |= score_sets(ctx, folder, missing, compute, resumable=False)
        return found

    objectives = {name: Dpo(logprobs[name], beta) for name in sets}
    before = scores.metrics(objectives, scored(scores.BEFORE) if run else logprobs)
    return {**scores.metrics(objectives, scored(scores.AFTER)), "before": before}


def _where_the_model_is(result: dict) -> str:
    readers = {"merged": "transformers", "adapter": "PEFT"}
    return "The model is in " + " and ".join(f"{name}/ (for {readers[name]})" for name in result["folders"])


@step(version="1", describe=_where_the_model_is)
def export(
    ctx: Context,
    model: Artifact,
    run: Artifact | None = None,
    tokenizer: Artifact | None = None,
    chat_template: str | None = None,
) -> dict:
    """Writes `merged/`, and `adapter/` too if `run`, which started from `model`, trained one."""
    from posttrain import folders
    from posttrain.data.chat import Chat

    base = folders.model_folder(model.path)
    written = ["merged"]
    folders.write_merged(ctx.out / "merged", base, run.path if run else None)
    if run and (run.path / folders.ADAPTER_CONFIG).exists():
        written.append("adapter")
        folders.write_adapter(ctx.out / "adapter", run.path, *_origin(model, base))

    source = folders.tokenizer_folder(tokenizer.path) if tokenizer else base
    chat = Chat(source, chat_template)
    for name in written:
        folders.write_chat_files(ctx.out / name, base, source, chat.template, chat.stop_tokens())
    return {"folders": written}


def _files(data: Artifact) -> list[str]:
    """A source's files, or all that an upstream step wrote."""
    if isinstance(data, Source):
        return list(data.files)
    return [str(file) for file in sorted(data.path.rglob("*")) if file.is_file()]


def _checked(model: Artifact, data: Artifact) -> Path:
    from posttrain import folders

    folder = folders.model_folder(model.path)
    folders.check_model(folder, data.path)
    return folder


def _origin(model: Artifact, folder: Path) -> tuple[str, str | None]:
    """The name and revision by which PEFT finds the base model."""
    result = None if isinstance(model, Source) else model.result
    if isinstance(result, dict) and {"repo", "commit"} <= result.keys():
        return result["repo"], result["commit"]
    return str(folder), None
