"""Where the trainer's batches come from."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from posttrain.data.token_cache import TokenDataset
from posttrain.nn.models import PyTree
from posttrain.objectives.scores import Task
from posttrain.planning import packing
from posttrain.planning.execution_plan import ExecutionPlan
from posttrain.planning.packing import MicroBatch
from posttrain.planning.schedule import Schedule


class Policy(NamedTuple):
    """The model in training, and how it is run. It is valid until the next update."""

    frozen: PyTree
    trained: PyTree
    plan: ExecutionPlan


class Batch(NamedTuple):
    """The examples of one update, as `indices` into a task, and packed."""

    task: Task
    indices: np.ndarray
    micro_batches: list[MicroBatch]


class BatchSource(Protocol):
    """Gives a batch for each step. It must follow from the step's number and the policy, for resumes."""

    @property
    def examples(self) -> TokenDataset:
        """The examples that row shapes are chosen for."""

    def example_batch(self) -> Batch:
        """Return a batch like those to come, for compiling. It needs no micro-batches."""

    def batches(self, steps: range, policy: Callable[[], Policy]) -> Iterator[Batch]:
        """Yield each step's batch. The next is asked for after the update, when `policy()` is new."""


@dataclass(frozen=True)
class DatasetBatches:
    """The batches of a fixed dataset, in the schedule's order."""

    task: Task
    schedule: Schedule

    @property
    def examples(self) -> TokenDataset:
        return self.task.examples

    def example_batch(self) -> Batch:
        return Batch(self.task, self.schedule.batch(1), [])

    def batches(self, steps: range, policy: Callable[[], Policy]) -> Iterator[Batch]:
        shapes = policy().plan.training

        def pack(step: int) -> Batch:
            indices = self.schedule.batch(step)
            return Batch(self.task, indices, packing.pack([self.examples[n] for n in indices], shapes))

        return _prefetch(pack, steps)


def _prefetch[T](make: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    """Prepare each step's input in a thread, while the devices run the step before."""
    with ThreadPoolExecutor(1) as pool:
        for coming, _ in pairwise(chain((pool.submit(make, step) for step in steps), [None])):
            assert coming
            yield coming.result()
