"""Where the trainer's batches come from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np

from posttrain.nn.models import PyTree
from posttrain.objectives.losses import TrainingObjective
from posttrain.objectives.scores import Task
from posttrain.planning import packing
from posttrain.planning.execution_plan import ExecutionPlan, Workload
from posttrain.planning.packing import MicroBatch
from posttrain.planning.schedule import Schedule


class Policy(NamedTuple):
    """The model in training, and how it is run. It is valid until the next update."""

    frozen: PyTree
    trained: PyTree
    plan: ExecutionPlan


class Batch(NamedTuple):
    """What one step trains on: the examples `indices` of an objective, packed."""

    objective: TrainingObjective
    indices: np.ndarray
    micro_batches: list[MicroBatch]
    answers: int  # of each example, or `update.BY_TOKEN`
    examples: int = 0  # These two are for throughput.
    tokens: int = 0
    temperature: float = 1.0
    # For each further update on this batch, its objective, given the log-probs before the first.
    reuses: Sequence[Callable[[np.ndarray], TrainingObjective]] = ()
    logged: Mapping[str, float] = MappingProxyType({})
    phase: str = "training"  # for the progress display


class BatchSource(Protocol):
    """Gives a batch for each step. It must follow from the step's number and the policy, for resumes."""

    @property
    def workload(self) -> Workload:
        """What the shapes of training's rows are chosen for."""

    @property
    def resident_bytes(self) -> int:
        """The device memory that it needs itself."""

    def example_batch(self) -> Batch:
        """Return a batch like those to come, for compiling. It needs no micro-batches."""

    def batches(self, steps: range, policy: Callable[[], Policy]) -> Iterator[Batch]:
        """Yield each step's batch. The next is asked for after the update, when `policy()` is new."""


@dataclass(frozen=True)
class DatasetBatches:
    """The batches of a fixed dataset, in the schedule's order."""

    task: Task
    schedule: Schedule
    resident_bytes = 0

    @property
    def workload(self) -> Workload:
        return Workload((), self.task.examples, self.schedule.training.batch_size, self.schedule.steps)

    def example_batch(self) -> Batch:
        return Batch(self.task.objective, self.schedule.batch(1), [], self.task.examples.answers)

    def batches(self, steps: range, policy: Callable[[], Policy]) -> Iterator[Batch]:
        examples, shapes = self.task.examples, policy().plan.training

        def pack(step: int) -> Batch:
            indices = self.schedule.batch(step)
            packed = packing.pack([examples[n] for n in indices], shapes)
            tokens = int((examples.prompt_lengths[indices, None] + examples.answer_lengths[indices]).sum())
            return Batch(self.task.objective, indices, packed, examples.answers, len(indices), tokens)

        return _prefetch(pack, steps)


def _prefetch[T](make: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    """Prepare each step's input in a thread, while the devices run the step before."""
    with ThreadPoolExecutor(1) as pool:
        for coming, _ in pairwise(chain((pool.submit(make, step) for step in steps), [None])):
            assert coming
            yield coming.result()
