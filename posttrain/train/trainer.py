"""The training loop, for any batch source and objective: update, log, and evaluate and checkpoint when due.

Batches, learning rates and dropout follow from the step's number, and a step's evaluation is logged before
its checkpoint. So a resume needs only the train state, the execution plan, the scores and the kept labels. On
several hosts, each runs this same loop and sees the same numbers.
"""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import jax
import numpy as np

from executor import Checkpoint, Context, UsageError
from posttrain.hf import folders
from posttrain.nn import devices, models
from posttrain.nn.logprobs import lower_scoring
from posttrain.objectives.losses import TrainingObjective
from posttrain.planning import packing
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import ExecutionPlan
from posttrain.planning.schedule import Schedule
from posttrain.settings import Compute
from posttrain.train import checkpointing, continuation, update
from posttrain.train.batches import Batch, BatchSource, Policy
from posttrain.train.continuation import Position
from posttrain.train.evaluation import Evaluator
from posttrain.train.optimizer import Optimizer
from posttrain.train.plan_selection import select_plan
from posttrain.train.retention import KeptCheckpoints


@dataclass
class Trainer:
    """Trains `model` on the batches of `source`, or goes on from the run `continues`, at `start`."""

    ctx: Context
    model: Path
    source: BatchSource
    evaluator: Evaluator
    schedule: Schedule
    compute: Compute
    start: Position
    continues: Path | None = None

    def run(self) -> dict:
        """Train, or resume, and write the result to `ctx.out`."""
        ctx, schedule = self.ctx, self.schedule
        done = ctx.last_checkpoint.step if ctx.last_checkpoint else 0
        ctx.progress(0, schedule.steps)  # From here on, a long silence is a hang.
        with devices.use_mesh(), ExitStack() as tracing:
            ctx.phase("loading")
            compiled, compilations = devices.compile_seconds(), update.compilations_so_far()
            self.load(done)
            if ctx.last_checkpoint:
                self.resume(ctx.last_checkpoint)
                self.keep(done)
            else:
                self.begin()

            first_traced, last_traced = self.compute.profile_steps or (math.inf, 0)
            steps = range(done + 1, schedule.steps + 1)
            batches = self.source.batches(steps, self.policy)
            for step in steps:
                if max(first_traced, done + 1) == step <= last_traced:
                    tracing.enter_context(jax.profiler.trace(ctx.out / "trace" / f"host-{ctx.rank}"))
                with jax.profiler.StepTraceAnnotation("update", step_num=step):
                    batch = self.update(step, batches)
                if step == last_traced:
                    tracing.close()
                if step == done + 1:
                    seconds = devices.compile_seconds() - compiled
                    count = update.compilations_so_far() - compilations
                    ctx.log({"time/compile": seconds, "time/compilations": count}, step=step)
                self.kept.record(self.training, step, self.evaluate(step) if schedule.evaluates(step) else {})
                ctx.phase(batch.phase)
                ctx.progress(step, schedule.steps)
                if self.kept.owed:
                    self.keep(step)
                elif step < schedule.steps and ctx.checkpoint_due:
                    self.checkpoint(step)

            ctx.phase("saving")
            self.write_model(ctx.out)
            self.write_metadata(schedule.steps, ctx.out)
            checkpointing.save(ctx, self.state._replace(trained=None), ctx.out)  # so that it can be continued
        return {"steps": schedule.steps} | ({"best_step": self.kept.best_step} if self.kept.best_step else {})

    def load(self, step: int) -> None:
        """Load the model, start the optimizer, and select and compile an execution plan."""
        ctx, model, compute = self.ctx, self.model, self.compute
        self.training, self.optimizer = self.schedule.training, Optimizer(self.schedule.training)
        adapter, seed = self.training.adapter, np.asarray(self.training.seed, np.uint32)
        architecture = folders.read_architecture(model)
        if self.continues:
            continuation.check_continuable(self.continues, adapter and architecture.resolve(adapter))
        with _timed(ctx, "load", step):
            self.frozen = (models.load_cached if adapter else models.load_earlier_stages)(
                model, compute.precision
            )
            if self.continues:
                trained = continuation.load_weights(model, self.continues, adapter)
            elif adapter:
                trained = models.init_adapters(self.frozen, adapter, seed)
            else:
                trained = models.load(model, "float32")
            self.state = self.optimizer.init(trained)

        def other_programs(plan: ExecutionPlan) -> Iterator[devices.Lowered]:
            for shape in dict.fromkeys(map(plan.shape_for, self.evaluator.sets.values())):
                yield lower_scoring(self.frozen, self.state.trained, shape, plan)
            yield self.optimizer.lower(self.state)

        def precompile(plan: ExecutionPlan) -> int:
            like = self.source.example_batch()
            inputs = self.gradient_inputs(1, like, like.objective)
            return update.precompile(self.frozen, self.state.trained, inputs, plan, other_programs(plan))

        ctx.phase("compiling")
        self.costs = CostModel(architecture, compute.precision, True, adapter, self.source.resident_bytes)
        workload = replace(self.source.workload, scored=tuple(self.evaluator.sets.values()))
        self.plan = select_plan(ctx, self.costs, workload, compute.micro_batch, precompile)
        self.kept = KeptCheckpoints()

    def policy(self) -> Policy:
        return Policy(self.frozen, self.state.trained, self.plan)

    def begin(self) -> None:
        if self.continues:
            self.state = continuation.load_optimizer(self.state, self.continues)
        logged = self.evaluate(0)
        if (metric := self.training.keep_best) and metric not in logged:
            raise UsageError(f"keep_best must be one of {', '.join(logged)}, not {metric!r}.")

    def resume(self, checkpoint: Checkpoint) -> None:
        self.state = checkpointing.load(self.state, checkpoint)
        with checkpointing.metadata(checkpoint) as folder:
            self.kept = KeptCheckpoints.load(folder)
            self.evaluator.load(checkpoint.step, folder)

    def gradient_inputs(self, step: int, batch: Batch, objective: TrainingObjective) -> update.GradientInputs:
        rate = self.training.adapter.dropout if self.training.adapter else 0
        dropout = update.DropoutSeed.of(rate, self.training.seed, self.start.updates + step) if rate else None
        inputs = objective.loss_inputs(batch.indices)
        return update.GradientInputs(
            batch.micro_batches, objective.loss, inputs, batch.answers, dropout, batch.temperature
        )

    def update(self, step: int, batches: Iterator[Batch]) -> Batch:
        """Train on the next batch, and return it. If it is reused, the means over its updates are logged."""
        start = time.perf_counter()
        batch, lr, updates = next(batches), self.schedule.learning_rate(step), []

        def gradient_of(objective: TrainingObjective) -> update.Gradient:
            inputs = self.gradient_inputs(step, batch, objective)
            return update.accumulate_gradients(self.frozen, self.state.trained, inputs, self.plan)

        def descend(objective: TrainingObjective) -> np.ndarray:
            gradient = gradient_of(objective)
            self.state, norm = self.optimizer.apply(self.state, gradient.grads, lr)
            updates.append(objective.metrics(batch.indices, gradient.logprobs) | {"grad_norm": norm})
            return gradient.logprobs

        objective = batch.objective
        if step == 1:
            objective = objective.for_first_batch(
                batch.indices, lambda: gradient_of(batch.objective).logprobs
            )
        first = descend(objective)
        for reuse in batch.reuses:
            descend(reuse(first))

        seconds = time.perf_counter() - start
        logged = {f"train/{name}": fmean(each[name] for each in updates) for name in updates[0]} | {
            "train/lr": lr,
            **batch.logged,
            "time/step": seconds,
            "throughput/examples_per_second": batch.examples / seconds,
            "throughput/tokens_per_second": batch.tokens / seconds,
            "throughput/padding": packing.padding_fraction(batch.micro_batches),
            "throughput/flops": len(updates) * self.costs.flops(*packing.useful_work(batch.micro_batches)),
        }
        self.ctx.log(logged, step=step)
        _require_finite(logged, step)
        return batch

    def evaluate(self, step: int) -> dict[str, float]:
        self.ctx.phase("evaluating")
        with _timed(self.ctx, "eval", step):
            logged = self.evaluator.evaluate(step, self.policy())
            self.ctx.log(logged, step=step)
        _require_finite(logged, step)
        return logged

    def keep(self, step: int) -> None:
        while self.kept.owed:
            self.checkpoint(step, self.kept.owed.pop(0))

    def checkpoint(self, step: int, label: str | None = None) -> None:
        with _timed(self.ctx, "checkpoint", step), self.ctx.checkpoint(step, keep=label) as folder:
            checkpointing.save(self.ctx, self.state, folder)
            self.write_metadata(step, folder)
            if label:
                self.write_model(folder)

    def write_model(self, folder: Path) -> None:
        weights = models.to_hf_weights(self.state.trained)
        if self.ctx.rank == 0:
            folders.write_trained(folder, weights, self.training.adapter)
        else:  # Each read is an all-gather, which every host must join.
            for name in sorted(weights.shapes):
                weights.read(name)

    def write_metadata(self, step: int, folder: Path) -> None:
        if self.ctx.rank == 0:
            self.plan.save(folder)
            self.kept.save(folder)
            self.start.after(step, self.training.batch_size).save(folder)
            self.evaluator.save(step, folder)


def _require_finite(metrics: dict[str, float], step: int) -> None:
    for name, value in metrics.items():
        if name.endswith(("/loss", "/grad_norm")) and not math.isfinite(value):
            raise FloatingPointError(f"{name} is {value} at step {step}. Try a lower lr.")


@contextmanager
def _timed(ctx: Context, name: str, step: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    ctx.log({f"time/{name}": time.perf_counter() - start}, step=step)
