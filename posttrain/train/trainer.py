"""The training loop, for any `Objective`: update, log, and evaluate and checkpoint when due.

Batches, learning rates and dropout follow from the step's number, and a step's evaluation is logged before
its checkpoint. So a resume needs only the train state, the execution plan, the scores and the kept labels. On
several hosts, each runs this same loop and sees the same numbers.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import jax
import numpy as np

from executor import Context, UsageError
from posttrain.hf import folders
from posttrain.nn import devices, models
from posttrain.nn.architecture import read_dimensions
from posttrain.nn.logprobs import score_set
from posttrain.objectives import scores
from posttrain.objectives.losses import Objective
from posttrain.objectives.scores import Scores, Task
from posttrain.planning import packing
from posttrain.planning.cost_model import CostModel
from posttrain.planning.execution_plan import ExecutionPlan, Workload
from posttrain.planning.packing import MicroBatch
from posttrain.planning.schedule import Schedule
from posttrain.settings import Compute
from posttrain.train import checkpointing, update
from posttrain.train.plan_selection import select_plan
from posttrain.train.retention import KeptCheckpoints


@dataclass
class Trainer:
    """Trains `model` on `task`, and evaluates it on `validation`."""

    ctx: Context
    model: Path
    task: Task
    validation: dict[str, Task]
    schedule: Schedule
    compute: Compute

    def run(self, known: Scores) -> dict:
        """Train, or resume, and write the result to `ctx.out`. `known` has the starting model's scores."""
        ctx, schedule = self.ctx, self.schedule
        done = ctx.last_checkpoint.step if ctx.last_checkpoint else 0
        with devices.use_mesh(), ExitStack() as tracing:
            ctx.phase("loading")
            compiled, compilations = devices.compile_seconds(), update.compilations_so_far()
            self.load(done)
            if ctx.last_checkpoint:
                self.resume(ctx.last_checkpoint.path)
                self.keep(done)
            else:
                self.begin(known)

            first_traced, last_traced = self.compute.profile_steps or (math.inf, 0)
            steps = range(done + 1, schedule.steps + 1)
            for step, micro_batches in zip(steps, _prefetch(self.pack, steps), strict=True):
                if max(first_traced, done + 1) == step <= last_traced:
                    tracing.enter_context(jax.profiler.trace(ctx.out / "trace" / f"host-{ctx.rank}"))
                with jax.profiler.StepTraceAnnotation("update", step_num=step):
                    self.update(step, micro_batches)
                if step == last_traced:
                    tracing.close()
                if step == done + 1:
                    seconds = devices.compile_seconds() - compiled
                    count = update.compilations_so_far() - compilations
                    ctx.log({"time/compile": seconds, "time/compilations": count}, step=step)
                self.kept.record(self.training, step, self.evaluate(step) if schedule.evaluates(step) else {})
                ctx.phase("training")
                ctx.progress(step, schedule.steps)
                if self.kept.owed:
                    self.keep(step)
                elif step < schedule.steps and ctx.checkpoint_due:
                    self.checkpoint(step)

            ctx.phase("saving")
            self.write_model(ctx.out)
            self.write_metadata(ctx.out)
        return {"steps": schedule.steps} | ({"best_step": self.kept.best_step} if self.kept.best_step else {})

    def load(self, step: int) -> None:
        """Load the model, start the optimizer, and select and compile an execution plan."""
        ctx, model, task, compute = self.ctx, self.model, self.task, self.compute
        self.training, self.sets = self.schedule.training, scores.sets_of(self.validation)
        adapter, seed = self.training.adapter, np.asarray(self.training.seed, np.uint32)
        with _timed(ctx, "load", step):
            if adapter:
                self.frozen = models.load_cached(model, compute.precision)
                trained = models.init_adapters(self.frozen, adapter, seed)
            else:
                self.frozen, trained = None, models.load(model, "float32")
            self.state = update.init_state(trained)

        def precompile(plan: ExecutionPlan) -> int:
            return update.precompile(self.frozen, self.state.trained, self.batch(1, [], task.objective), plan)

        ctx.phase("compiling")
        self.costs = CostModel(read_dimensions(model), compute.precision, True, adapter)
        sets, steps = tuple(self.sets.values()), self.schedule.steps
        workload = Workload(sets, task.examples, self.training.batch_size, steps)
        self.plan = select_plan(ctx, self.costs, workload, compute.micro_batch, precompile)
        self.kept = KeptCheckpoints()
        self.before: Scores = {}
        self.current: Scores = {}  # of the current weights, so empty between evaluations

    def begin(self, known: Scores) -> None:
        self.current = known
        logged = self.evaluate(0)
        self.before = self.current
        if (metric := self.training.keep_best) and metric not in logged:
            raise UsageError(f"keep_best must be one of {', '.join(logged)}, not {metric!r}.")

    def resume(self, folder: Path) -> None:
        self.state, self.kept = checkpointing.load(self.state, folder), KeptCheckpoints.load(folder)
        self.before = scores.find([folder], scores.BEFORE, self.sets)
        self.current = scores.find([folder], scores.AFTER, self.sets)

    def pack(self, step: int) -> list[MicroBatch]:
        examples = [self.task.examples[index] for index in self.schedule.batch(step)]
        return packing.pack(examples, self.plan.training)

    def batch(self, step: int, micro_batches: list[MicroBatch], objective: Objective) -> update.Batch:
        rate = self.training.adapter.dropout if self.training.adapter else 0
        dropout_seed = update.DropoutSeed.of(rate, self.training.seed, step) if rate else None
        inputs = objective.loss_inputs(self.schedule.batch(step))
        return update.Batch(micro_batches, objective.loss, inputs, self.task.examples.answers, dropout_seed)

    def update(self, step: int, micro_batches: list[MicroBatch]) -> None:
        start = time.perf_counter()
        training, objective, indices = self.training, self.task.objective, self.schedule.batch(step)

        def gradient_of(objective: Objective) -> update.Gradient:
            batch = self.batch(step, micro_batches, objective)
            return update.accumulate_gradients(self.frozen, self.state.trained, batch, self.plan)

        if step == 1:
            objective = objective.for_first_batch(indices, lambda: gradient_of(self.task.objective).logprobs)
        gradient = gradient_of(objective)
        lr, clip = self.schedule.learning_rate(step), training.max_grad_norm or math.inf
        settings = devices.scalars(lr=lr, max_grad_norm=clip, weight_decay=training.weight_decay)
        self.state, norm = update.apply_adamw((gradient.grads, settings), self.state)
        self.current = {}
        metrics = objective.metrics(indices, gradient.logprobs) | {"lr": lr, "grad_norm": float(norm)}

        seconds = time.perf_counter() - start
        examples = self.task.examples
        tokens = int((examples.prompt_lengths[indices, None] + examples.answer_lengths[indices]).sum())
        logged = {f"train/{name}": value for name, value in metrics.items()} | {
            "time/step": seconds,
            "throughput/examples_per_second": len(indices) / seconds,
            "throughput/tokens_per_second": tokens / seconds,
            "throughput/padding": packing.padding_fraction(micro_batches),
            "throughput/flops": self.costs.flops(*packing.useful_work(micro_batches)),
        }
        self.ctx.log(logged, step=step)
        _require_finite(logged, step)

    def evaluate(self, step: int) -> dict[str, float]:
        self.ctx.phase("evaluating")
        with _timed(self.ctx, "eval", step):
            for name, examples in self.sets.items():
                if name not in self.current:
                    self.current[name] = score_set(self.frozen, self.state.trained, examples, self.plan)
            logged = scores.metrics(self.validation, self.current)
            self.ctx.log(logged, step=step)
        _require_finite(logged, step)
        return logged

    def keep(self, step: int) -> None:
        while self.kept.owed:
            self.checkpoint(step, self.kept.owed.pop(0))

    def checkpoint(self, step: int, label: str | None = None) -> None:
        with _timed(self.ctx, "checkpoint", step), self.ctx.checkpoint(step, keep=label) as folder:
            checkpointing.save(self.state, folder)
            self.write_metadata(folder)
            if label:
                self.write_model(folder)

    def write_model(self, folder: Path) -> None:
        weights = models.to_hf_weights(self.state.trained)
        if self.ctx.rank == 0:
            folders.write_trained(folder, weights, self.training.adapter)
        else:  # Each read is an all-gather, which every host must join.
            for name in sorted(weights.shapes):
                weights.read(name)

    def write_metadata(self, folder: Path) -> None:
        if self.ctx.rank == 0:
            self.plan.save(folder)
            self.kept.save(folder)
            scores.save_all(folder, scores.BEFORE, self.sets, self.before)
            scores.save_all(folder, scores.AFTER, self.sets, self.current)


def _prefetch[T](make: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    """Prepare each step's input in a thread, while the devices run the step before."""
    with ThreadPoolExecutor(1) as pool:
        for coming, _ in pairwise(chain((pool.submit(make, step) for step in steps), [None])):
            assert coming
            yield coming.result()


def _require_finite(metrics: dict[str, float], step: int) -> None:
    for name, value in metrics.items():
        if name.endswith(("/loss", "/grad_norm")) and not math.isfinite(value):
            raise FloatingPointError(f"{name} is {value} at step {step}. Try a lower lr.")


@contextmanager
def _timed(ctx: Context, name: str, step: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    ctx.log({f"time/{name}": time.perf_counter() - start}, step=step)
