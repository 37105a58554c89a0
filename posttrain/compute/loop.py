"""The training loop, for any `Objective`: update, log, evaluate when due, checkpoint when due.

Batches and learning rates follow from the step's number, and a step's evaluation is logged before its
checkpoint. So the state, the numeric profile and the starting scores are all that a resume needs.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from executor import Context
from posttrain import folders, scores
from posttrain.compute import devices, models, shards, update
from posttrain.compute.logprobs import score_set
from posttrain.compute.profile import Profile, profile_for
from posttrain.config import Compute, Training
from posttrain.data.cache import Examples
from posttrain.objectives import Objective
from posttrain.schedule import Schedule

type Scores = dict[str, np.ndarray]  # log-probs, by the name of the validation set


@dataclass(frozen=True)
class Task:
    examples: Examples
    objective: Objective


def train(
    ctx: Context,
    model: Path,
    task: Task,
    validation: dict[str, Task],
    schedule: Schedule,
    compute: Compute,
    before: Scores | None = None,
) -> dict:
    """Trains `model` and leaves the result in `ctx.out`. `before` is its scores, where they are known."""
    sets = {name: each.examples for name, each in validation.items()}
    with devices.on_devices():
        ctx.phase("loading")
        done = ctx.last_checkpoint.step if ctx.last_checkpoint else 0
        compiled = devices.compile_seconds()
        with _timed(ctx, "load", done):
            profile = profile_for(
                ctx, compute, list(sets.values()), task.examples, schedule.training.batch_size
            )
            print(profile)
            run = _Run(ctx, task, validation, schedule, compute, profile, model)
        if ctx.last_checkpoint:
            before = scores.load_all(ctx.last_checkpoint.path, scores.BEFORE, sets)
        else:
            before = run.evaluate(0, before)

        after = before
        ctx.phase("compiling")
        for step in range(done + 1, schedule.steps + 1):
            run.update(step)
            if step == done + 1:
                ctx.log({"time/compile": devices.compile_seconds() - compiled}, step=step)
            if schedule.evaluates(step):
                after = run.evaluate(step)
            ctx.phase("training")
            ctx.progress(step, schedule.steps)
            if step < schedule.steps and ctx.checkpoint_due:
                with _timed(ctx, "checkpoint", step), ctx.checkpoint(step) as folder:
                    shards.save(run.state, folder)
                    if ctx.rank == 0:
                        profile.save(folder)
                        scores.save_all(folder, scores.BEFORE, sets, before)

        ctx.phase("saving")
        tensors = models.to_tensors(run.frozen, run.state.trained)
    if ctx.rank == 0:
        folders.write_trained(ctx.out, tensors, schedule.training.adapter)
        profile.save(ctx.out)
        scores.save_all(ctx.out, scores.BEFORE, sets, before)
        scores.save_all(ctx.out, scores.AFTER, sets, after)
    return {"steps": schedule.steps}


class _Run:
    def __init__(
        self,
        ctx: Context,
        task: Task,
        validation: dict[str, Task],
        schedule: Schedule,
        compute: Compute,
        profile: Profile,
        model: Path,
    ):
        self.ctx, self.task, self.validation, self.schedule = ctx, task, validation, schedule
        self.precision, self.profile = compute.precision, profile
        self.frozen, trained = _policy(model, schedule.training, profile.attention, compute.precision)
        self.state = update.start(trained)
        if ctx.last_checkpoint:
            self.state = shards.load(self.state, ctx.last_checkpoint.path)

    def update(self, step: int) -> None:
        assert self.profile.training
        began = time.perf_counter()
        training, objective = self.schedule.training, self.task.objective
        members = self.schedule.batch(step)
        batch = [self.task.examples[member] for member in members]
        gradient = update.gradient(
            self.frozen,
            self.state.trained,
            batch,
            objective.loss,
            objective.terms(members),
            self.profile.training,
            self.precision,
        )
        lr = self.schedule.learning_rate(step)
        settings = devices.scalars(
            lr=lr, max_grad_norm=training.max_grad_norm or math.inf, weight_decay=training.weight_decay
        )
        self.state, norm = update.apply((gradient.total, settings), self.state)
        metrics = objective.metrics(members, gradient.logprobs) | {"lr": lr, "grad_norm": float(norm)}

        seconds = time.perf_counter() - began
        tokens = sum(len(example.prompt) + len(answer) for example in batch for answer in example.answers)
        logged = {f"train/{name}": value for name, value in metrics.items()} | {
            "time/step": seconds,
            "throughput/examples_per_second": len(batch) / seconds,
            "throughput/tokens_per_second": tokens / seconds,
            "throughput/padding": gradient.padding,
        }
        self.ctx.log(logged, step=step)
        _require_finite(logged, ["train/loss", "train/grad_norm"], step)

    def evaluate(self, step: int, known: Scores | None = None) -> Scores:
        self.ctx.phase("evaluating")
        with _timed(self.ctx, "eval", step):
            found = known or {
                name: score_set(
                    self.frozen, self.state.trained, task.examples, self.profile.scoring, self.precision
                )
                for name, task in self.validation.items()
            }
            logged = scores.metrics({name: task.objective for name, task in self.validation.items()}, found)
            self.ctx.log(logged, step=step)
        _require_finite(logged, [f"eval/{name}/loss" for name in found], step)
        return found


def _policy(
    model: Path, training: Training, attention: str, precision: str
) -> tuple[models.Tree, models.Tree]:
    if training.adapter is None:
        return None, models.load(model, attention, "float32")
    base = models.resident(model, attention, precision)
    return base, models.new_adapters(base, training.adapter, np.asarray(training.seed, np.uint32))


def _require_finite(metrics: dict[str, float], names: list[str], step: int) -> None:
    for name in names:
        if not math.isfinite(metrics[name]):
            raise FloatingPointError(f"{name} is {metrics[name]} at step {step}. Try a lower lr.")


@contextmanager
def _timed(ctx: Context, name: str, step: int) -> Iterator[None]:
    began = time.perf_counter()
    yield
    ctx.log({f"time/{name}": time.perf_counter() - began}, step=step)
